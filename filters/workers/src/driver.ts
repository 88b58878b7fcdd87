import type { Alarm, Guest } from "./guest.js";
import type { Invocation } from "./invocation.js";
import { NEVER_SENT, send } from "./limiter.js";
import { FAULT } from "./reply.js";

/** A timer cannot be cleared from another request, so none is set for longer than this. */
const LONGEST_TIMER = 1_000;
/** A timer or call that is this late has died with its invocation. */
const GRACE = 500;
/** A held request looks after itself this soon, and then ever less often, so that a long queue is cheap. */
const FIRST_NAP = 250;
const LONGEST_NAP = 2_000;
/** A held request that has not stirred for this long was ended without notice, as for using too much CPU. */
const SILENCE = 10_000;
/** Other requests end without notice whenever they are cancelled. They hold only memory, which this caps. */
const MAX_UNHELD = 10_000;
/** More than one, in case the first has died. */
const MOST_WOKEN = 4;

interface Held {
  invocation: Invocation;
  seenAt: number;
}

/** The timer that runs for the module's alarm. */
interface Shift {
  alarm: Alarm;
  invocation: Invocation;
  endsAt: number;
}

/** Gives one instance its ticks and carries its calls, using whichever requests are alive. */
export class Driver {
  readonly guest: Guest;
  readonly #held = new Map<number, Held>();
  #shift: Shift | undefined;
  #sweptAt = 0;

  constructor(guest: Guest) {
    this.guest = guest;
  }

  /** Follows each call into the module, and takes the invocation that is running. */
  attend(invocation: Invocation, isAsked = false): void {
    const now = Date.now();
    if (Math.abs(now - this.#sweptAt) >= GRACE) this.#sweep(now);
    if (this.guest.outbox.length > 0) {
      // Under load each answer starts the next call, so one invocation would otherwise make them all.
      const isFresher = (other: Invocation) => other.calls < invocation.calls || !invocation.mayCall;
      if (isAsked || !invocation.isTired || !this.#wake(isFresher)) this.#carry(invocation);
    }
    this.#keepTime(invocation, now);
  }

  /**
   * Keeps a stream's invocation on call while `lasts`, so that it depends on no other staying alive.
   * `onWake` runs under that invocation each time that it stirs.
   */
  async hold(id: number, invocation: Invocation, lasts: () => boolean, onWake?: () => void): Promise<void> {
    const held = { invocation, seenAt: Date.now() };
    const goesOn = () => this.guest.streams.has(id) && lasts();
    this.#held.set(id, held);
    invocation.isHeld = true;
    for (let nap = FIRST_NAP; goesOn(); nap = Math.min(2 * nap, LONGEST_NAP)) {
      await invocation.nap(nap);
      held.seenAt = Date.now();
      onWake?.();
      if (goesOn()) this.attend(invocation, true);
    }
    this.#held.delete(id);
    invocation.isHeld = false;
  }

  #carry(invocation: Invocation): void {
    for (const call of this.guest.outbox.splice(0)) {
      const answer = invocation.mayCall ? send(call, invocation.env) : Promise.resolve(NEVER_SENT);
      const sentAt = Date.now();
      invocation.calls += 1;
      invocation.extend(
        answer.then((answer) => {
          invocation.noteCallEnded(Date.now() - sentAt);
          this.guest.endCall(call.token, answer);
          this.attend(invocation);
        }),
      );
    }
  }

  #keepTime(invocation: Invocation, now: number): void {
    const [alarm, running] = [this.guest.alarm, this.#shift];
    if (!alarm) return;
    if (running?.alarm === alarm && now < running.endsAt + GRACE) {
      // Taking over early means that the last request of a busy spell has time left to wind it up.
      if (!running.invocation.isTired || invocation.isTired) return;
    }
    if (!invocation.mayKeepTime) {
      this.#wake(() => true);
      return;
    }
    alarm.left = Math.max(0, Math.min(alarm.left, alarm.dueAt - now));
    const delay = Math.min(alarm.left, LONGEST_TIMER);
    const shift = { alarm, invocation, endsAt: now + delay };
    this.#shift = shift;
    invocation.after(delay, () => {
      if (this.#shift !== shift) return;
      this.#shift = undefined;
      alarm.left -= delay;
      if (alarm.left <= 0 && this.guest.alarm === alarm) {
        alarm.left = alarm.period;
        alarm.dueAt = Date.now() + alarm.period;
        this.guest.tick();
      }
      this.attend(invocation);
    });
  }

  /** Asks held requests to take over, and returns whether there was any. */
  #wake(isFit: (invocation: Invocation) => boolean): boolean {
    let woken = 0;
    for (const { invocation } of this.#held.values()) {
      if (!isFit(invocation)) continue;
      invocation.wake();
      if (++woken === MOST_WOKEN) break;
    }
    return woken > 0;
  }

  /** Ends the calls and streams of invocations that died. */
  #sweep(now: number): void {
    const { deadlines, outbox, streams } = this.guest;
    this.#sweptAt = now;
    for (const [id, { invocation, seenAt }] of this.#held) {
      if (now - seenAt <= SILENCE) continue;
      this.#held.delete(id);
      invocation.isHeld = false;
      streams.get(id)?.decide(FAULT);
      this.guest.close(id);
    }
    for (const [token, deadline] of deadlines) {
      if (now <= deadline + GRACE) continue;
      const unsent = outbox.findIndex((call) => call.token === token);
      if (unsent >= 0) outbox.splice(unsent, 1);
      this.guest.endCall(token, unsent >= 0 ? NEVER_SENT : undefined);
    }
    for (const [id, stream] of streams) {
      if (streams.size - this.#held.size <= MAX_UNHELD) break;
      if (!this.#held.has(id) && stream.verdict !== "pending") this.guest.close(id);
    }
  }
}
