import type { Driver } from "./driver.js";
import type { Interest, Side } from "./guest.js";
import type { Invocation } from "./invocation.js";
import type { Edit, Excess, Stream } from "./stream.js";

const NO_BYTES = new Uint8Array(0);

/** One request's calls into the module. Whatever each of them starts runs under that request's invocation. */
export class Passage {
  readonly #driver: Driver;
  readonly #invocation: Invocation;
  readonly #stream: Stream;
  readonly #onExcess: (excess: Excess) => unknown;
  readonly #id: number;
  /** The bodies that the module has changed, and may be keeping bytes of. */
  #edited: Set<Side> | undefined;

  /** Shows the module the request's headers. */
  constructor(driver: Driver, invocation: Invocation, stream: Stream, onExcess: (excess: Excess) => unknown) {
    this.#onExcess = onExcess;
    this.#driver = driver;
    this.#invocation = invocation;
    this.#stream = stream;
    this.#id = driver.guest.open(stream);
    driver.attend(invocation);
  }

  get interest(): Interest {
    return this.#driver.guest.interest(this.#id);
  }

  /** Keeps the invocation on call for the module while `lasts`, or until the stream ends. */
  hold(lasts: () => boolean, onWake?: () => void): Promise<void> {
    this.#stream.onNews = () => this.#invocation.wake();
    return this.#driver.hold(this.#id, this.#invocation, lasts, onWake);
  }

  /** Returns the module's changes to the headers. */
  showResponse(response: Response, isEnd: boolean): Edit[] {
    this.#driver.guest.respond(this.#id, response, isEnd);
    return this.#stream.responseEdits;
  }

  showRequestChunk(chunk: Uint8Array | undefined): Uint8Array {
    return this.#show("request", chunk);
  }

  showResponseChunk(chunk: Uint8Array | undefined): Uint8Array {
    return this.#show("response", chunk);
  }

  showFrames(frames: Uint8Array): void {
    this.#driver.guest.showFrames(this.#id, frames);
    this.#driver.attend(this.#invocation);
  }

  /** What has become of the frames that were last shown. They are lost if the stream is closed, as by a trap. */
  takeFrames(): Uint8Array | "undecided" | "reset" | "lost" {
    if (this.#stream.excess) void this.reportExcess();
    const { isReset, isPaused, chunk } = this.#stream;
    if (isReset) return "reset";
    if (!this.#driver.guest.streams.has(this.#id)) return "lost";
    return isPaused ? "undecided" : (chunk ?? NO_BYTES);
  }

  /** A fault in the Worker's logging must not change an answer. The callback may be async. */
  async reportExcess(): Promise<void> {
    const { excess } = this.#stream;
    this.#stream.excess = undefined;
    try {
      if (excess) await this.#onExcess(excess);
    } catch (fault) {
      console.error("levee: onExcess failed:", fault);
    }
  }

  /** Ends the stream once `sent` settles, which may be long after the handler has returned. */
  endAfter(sent: Promise<void>): void {
    this.#driver.attend(this.#invocation);
    this.#invocation.extend(
      sent.then(() => {
        this.#invocation.allowSettlement();
        this.end();
      }),
    );
  }

  end(): void {
    this.#driver.guest.close(this.#id);
    this.#invocation.wake();
    this.#driver.attend(this.#invocation);
  }

  #show(side: Side, chunk: Uint8Array | undefined): Uint8Array {
    const shown = chunk ?? NO_BYTES;
    const left = this.#driver.guest.showChunk(this.#id, side, shown, chunk === undefined);
    if (!left && this.#edited?.has(side)) {
      throw new Error(`levee: the module has stopped editing the ${side}'s body, so the rest would not fit`);
    }
    if (left && left !== shown) this.#edited = (this.#edited ?? new Set<Side>()).add(side);
    this.#driver.attend(this.#invocation);
    return left ?? shown;
  }
}
