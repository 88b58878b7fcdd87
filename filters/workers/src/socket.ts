import { type Close, framesFor, readFrames, type Verdict } from "./frames.js";
import type { Passage } from "./passage.js";

type Message = string | ArrayBuffer;

/** How long the handler's answers to the last admitted messages still reach the client. */
const ANSWER_TIME = 300;
/** The frames of this many messages are few enough for the module to cut between any two of them. */
const MOST_AT_ONCE = 1_000;
/** The runtime reads on while messages wait for the limiter, so their memory needs a bound. */
const MOST_WAITING_BYTES = 8 << 20;
/** What a waiting message costs beside its payload. */
const OVERHEAD = 256;

const UNAVAILABLE: Close = { code: 1013, reason: "limiter_unavailable" };
const DENIED: Close = { code: 1008, reason: "denied" };
const BROKEN: Close = { code: 1011, reason: "" };
/** Codes that an event may report, and no frame may carry. */
const NO_STATUS = 1005;
const ABNORMAL = 1006;

/** Stands between a client's WebSocket and the handler's, and passes on the messages that the module admits. */
export class SocketRelay {
  /** The end that goes into the response. */
  readonly outer: WebSocket;
  /** Settles when both sides are closed. */
  readonly ended: Promise<void>;
  readonly #client: WebSocket;
  readonly #handler: WebSocket;
  readonly #passage: Passage;
  readonly #waiting: Message[] = [];
  #waitingBytes = 0;
  /** How many messages the module has yet to decide. It is shown no more until then. */
  #shown: number | undefined;
  /** The client's own Close, which follows its waiting messages. */
  #clientClose: Close | undefined;
  /** Set once the handler has been sent a Close. The client gets the same. */
  #closing: Close | undefined;
  #onEnd = () => {};

  constructor(handler: WebSocket, passage: Passage) {
    const pair = new WebSocketPair();
    [this.outer, this.#client, this.#handler, this.#passage] = [pair[0], pair[1], handler, passage];
    this.ended = new Promise((resolve) => {
      this.#onEnd = resolve;
    });
    listen(
      this.#client,
      (message) => this.#take(message),
      (close) => {
        this.#clientClose ??= close;
        this.advance();
      },
    );
    listen(
      handler,
      (message) => attempt(() => this.#client.send(message)),
      (close) => this.#finish(close),
    );
  }

  /** Carries out what the module has decided. Call it under the socket's own invocation, whenever there is news. */
  advance(): void {
    while (!this.#closing) {
      const verdict = this.#consult();
      if (!verdict) return;
      const { admitted, close } = verdict;
      for (const message of this.#waiting.splice(0, admitted)) {
        this.#waitingBytes -= weight(message);
        attempt(() => this.#handler.send(message));
      }
      const isDrained = this.#waiting.length === 0;
      const ending = close ?? (isDrained ? this.#clientClose : undefined);
      if (ending) this.#close(ending);
      if (isDrained) return;
    }
  }

  /** Shows the module the next messages, unless it has some. Gives nothing while it is undecided. */
  #consult(): Verdict | undefined {
    if (this.#shown === undefined) {
      // With no message, the empty chunk gives the module a place for its Close.
      this.#shown = Math.min(this.#waiting.length, MOST_AT_ONCE);
      this.#passage.showFrames(framesFor(this.#shown));
    }
    const [frames, shown] = [this.#passage.takeFrames(), this.#shown];
    if (frames === "undecided") return undefined;
    this.#shown = undefined;
    if (frames === "lost") return { admitted: 0, close: UNAVAILABLE };
    if (frames === "reset") return { admitted: 0, close: DENIED };
    const { admitted, close } = readFrames(frames);
    // The module drops frames only once it has shut the caller out.
    return { admitted, close: close ?? (admitted < shown ? DENIED : undefined) };
  }

  #take(message: Message): void {
    if (this.#closing) return;
    const isFull = this.#waitingBytes > MOST_WAITING_BYTES;
    this.#waiting.push(message);
    this.#waitingBytes += weight(message);
    if (isFull) this.#close(UNAVAILABLE);
    else this.advance();
  }

  /** The client is closed when the handler has answered this Close, or has had its time. */
  #close(close: Close): void {
    this.#closing = close;
    this.#waiting.length = 0;
    shut(this.#handler, close);
    setTimeout(() => this.#finish(close), ANSWER_TIME);
  }

  #finish(close: Close): void {
    this.#closing ??= close;
    shut(this.#client, this.#closing);
    shut(this.#handler, this.#closing);
    this.#onEnd();
  }
}

function listen(
  socket: WebSocket,
  onMessage: (message: Message) => void,
  onClose: (close: Close) => void,
): void {
  socket.binaryType = "arraybuffer";
  socket.addEventListener("message", ({ data }) => onMessage(data));
  socket.addEventListener("close", ({ code, reason }) =>
    onClose(code === ABNORMAL ? BROKEN : { code, reason }),
  );
  socket.addEventListener("error", () => onClose(BROKEN));
  // Otherwise the runtime answers a Close at once, ahead of the messages that are still on their way.
  socket.accept({ allowHalfOpen: true });
}

function shut(socket: WebSocket, { code, reason }: Close): void {
  attempt(() => (code === NO_STATUS ? socket.close() : socket.close(code, reason)));
}

/** A socket throws once its other end has gone, which its own event reports. */
function attempt(act: () => void): void {
  try {
    act();
  } catch {}
}

function weight(message: Message): number {
  return OVERHEAD + (typeof message === "string" ? message.length : message.byteLength);
}
