import type { LeveeEnv } from "./limiter.js";

/** Past either of these, an invocation leaves shared work to a fresher one if there is any. */
const FAIR_CALLS = 4;
const FAIR_LINGER = 1_000;
/** The free plan allows 50 subrequests, and most of them belong to the handler. */
const MAX_CALLS = 16;
/** Time for leases to go back and a report to go out. With a call's 20 s, it is within waitUntil's 30. */
const MAX_LINGER = 8_000;

/**
 * One run of the fetch handler. Timers and calls belong to the run that starts them and die with it,
 * so the module borrows them from each in turn, within bounds.
 */
export class Invocation {
  readonly env: LeveeEnv;
  calls = 0;
  /** Whether its own request waits or holds a slot, and so needs the work done however long that takes. */
  isHeld = false;
  readonly #context: ExecutionContext;
  #maxCalls = MAX_CALLS;
  #lingered = 0;
  #wake: (() => void) | undefined;

  constructor(env: LeveeEnv, context: ExecutionContext) {
    this.env = env;
    this.#context = context;
  }

  get isTired(): boolean {
    return this.calls >= FAIR_CALLS || this.#lingered >= FAIR_LINGER;
  }

  get mayCall(): boolean {
    return this.isHeld || (this.calls < this.#maxCalls && this.#lingered <= MAX_LINGER);
  }

  /** Ends before `mayCall` does, since a tick can start several calls. */
  get mayKeepTime(): boolean {
    return (
      this.isHeld || (this.calls < this.#maxCalls - FAIR_CALLS && this.#lingered < MAX_LINGER - FAIR_LINGER)
    );
  }

  /** Leaves room to tell the limiter how a long response has ended, whatever was spent while it lasted. */
  allowSettlement(): void {
    this.#maxCalls = Math.max(MAX_CALLS, this.calls + 2 * FAIR_CALLS);
  }

  /** A slow call uses up the time that `waitUntil` gives, even while no timer runs. */
  noteCallEnded(took: number): void {
    if (!this.isHeld) this.#lingered = Math.max(this.#lingered, took);
  }

  /** Lets work finish even if the request is answered or cancelled first. */
  extend(work: Promise<unknown>): void {
    this.#context.waitUntil(work);
  }

  after(delay: number, act: () => void): void {
    const timer = new Promise((resolve) => setTimeout(resolve, delay));
    this.extend(
      timer.then(() => {
        if (!this.isHeld) this.#lingered += Math.max(delay, 1);
        act();
      }),
    );
  }

  /** Without a timer of its own, the runtime would cancel a waiting request as hung. */
  async nap(longest: number): Promise<void> {
    let timer: ReturnType<typeof setTimeout> | undefined;
    await new Promise<void>((resolve) => {
      this.#wake = resolve;
      timer = setTimeout(resolve, longest);
    });
    if (timer !== undefined) clearTimeout(timer);
  }

  /** Safe while another request runs: the runtime resumes the sleeper under its own I/O. */
  wake(): void {
    this.#wake?.();
    this.#wake = undefined;
  }
}
