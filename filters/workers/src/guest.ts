import { type Instance, importsFor, type Setting } from "./imports.js";
import module from "./levee.wasm";
import type { Answer, Call } from "./limiter.js";
import { Memory } from "./memory.js";
import { FAULT } from "./reply.js";
import type { Stream } from "./stream.js";

/** A call must end within the 30 s for which `waitUntil` keeps an invocation alive. */
const LONGEST_CALL = 20_000;

interface Exports {
  memory: WebAssembly.Memory;
  malloc(size: number): number;
  _initialize(): void;
  proxy_on_context_create(context: number, root: number): void;
  proxy_on_configure(root: number, size: number): number;
  proxy_on_tick(root: number): void;
  proxy_on_request_headers(stream: number, count: number, isEnd: number): number;
  proxy_on_request_body(stream: number, size: number, isEnd: number): number;
  proxy_on_response_headers(stream: number, count: number, isEnd: number): number;
  proxy_on_response_body(stream: number, size: number, isEnd: number): number;
  proxy_on_http_call_response(
    root: number,
    token: number,
    headers: number,
    size: number,
    trailers: number,
  ): void;
  proxy_on_done(context: number): number;
  levee_interest(stream: number): number;
}

export type Side = "request" | "response";

/** What the module wants of a request at present. */
export interface Interest {
  /** It cannot be decided without more of its body. */
  awaitsBody: boolean;
  /** Its body and its response's are read as they pass, and may be edited. */
  watchesBodies: boolean;
  /** It holds something until its response's body ends. */
  holdsPermit: boolean;
  /** It is a handshake, and the messages of its WebSocket are counted. */
  countsMessages: boolean;
}

/** The module's wish to be ticked. Each wish is a new object, which is how a timer finds that it is stale. */
export interface Alarm {
  readonly period: number;
  dueAt: number;
  /** Counted down by timers too, so that ticks come even if the clock stands still. */
  left: number;
}

const ROOT = 1;
const CONTINUE = 0;
const LAST_ID = 0x3fff_ffff;

/** One instance of the module. After a trap it does nothing, and has to be replaced. */
export class Guest implements Instance {
  readonly memory: Memory;
  readonly streams = new Map<number, Stream>();
  /** Calls that no request has taken on yet. */
  readonly outbox: Call[] = [];
  /** For each call without an answer, when its timeout ends. */
  readonly deadlines = new Map<number, number>();
  context = ROOT;
  answer: Answer | undefined;
  alarm: Alarm | undefined;
  hasTrapped = false;
  readonly #exports: Exports;
  readonly #setting: Setting;
  #lastId = ROOT;

  constructor(setting: Setting) {
    this.#setting = setting;
    this.#exports = new WebAssembly.Instance(module, importsFor(this, setting)).exports as unknown as Exports;
    this.memory = new Memory(this.#exports.memory, this.#exports.malloc);
  }

  /** Returns whether the module accepts the policy file. It logs why not. */
  configure(): boolean {
    const isAccepted = this.#enter(ROOT, (exports) => {
      exports._initialize();
      exports.proxy_on_context_create(ROOT, 0);
      return exports.proxy_on_configure(ROOT, this.#setting.policy.length);
    });
    return Boolean(isAccepted);
  }

  /** Shows the module a new request, and returns its id. */
  open(stream: Stream): number {
    const id = this.#nextId();
    this.streams.set(id, stream);
    const action = this.#enter(id, (exports) => {
      exports.proxy_on_context_create(id, ROOT);
      return exports.proxy_on_request_headers(id, 0, Number(!stream.hasBody && !stream.isHandshake));
    });
    if (action === CONTINUE) stream.decide("forward");
    stream.detach();
    return id;
  }

  interest(id: number): Interest {
    const bits = this.#enter(id, (exports) => exports.levee_interest(id)) ?? 0;
    return {
      awaitsBody: (bits & 1) !== 0,
      watchesBodies: (bits & 2) !== 0,
      holdsPermit: (bits & 4) !== 0,
      countsMessages: (bits & 16) !== 0,
    };
  }

  /** Returns the piece as the module leaves it, or nothing if the stream has been closed. */
  showChunk(id: number, side: Side, chunk: Uint8Array, isEnd: boolean): Uint8Array | undefined {
    const stream = this.streams.get(id);
    if (!stream) return undefined;
    stream.chunk = chunk;
    const action = this.#enter(id, (exports) =>
      exports[`proxy_on_${side}_body`](id, chunk.length, Number(isEnd)),
    );
    const left = stream.chunk;
    stream.chunk = undefined;
    if (action === CONTINUE) stream.decide("forward");
    return this.hasTrapped ? undefined : left;
  }

  /** Leaves the frames in the stream's `chunk`, where the module may change them until it lets them go on. */
  showFrames(id: number, frames: Uint8Array): void {
    const stream = this.streams.get(id);
    if (!stream) return;
    stream.chunk = frames;
    stream.isPaused = true;
    const action = this.#enter(id, (exports) => exports.proxy_on_request_body(id, frames.length, 0));
    if (action === CONTINUE) stream.isPaused = false;
  }

  respond(id: number, response: Response, isEnd: boolean): void {
    const stream = this.streams.get(id);
    if (!stream) return;
    stream.response = response;
    this.#enter(id, (exports) => exports.proxy_on_response_headers(id, 0, Number(isEnd)));
    stream.response = undefined;
  }

  close(id: number): void {
    if (this.streams.delete(id)) this.#enter(id, (exports) => exports.proxy_on_done(id));
  }

  tick(): void {
    this.#enter(ROOT, (exports) => exports.proxy_on_tick(ROOT));
  }

  /** Only the first end of a call counts. */
  endCall(token: number, answer: Answer | undefined): void {
    if (!this.deadlines.delete(token)) return;
    this.answer = answer;
    this.#enter(ROOT, (exports) =>
      exports.proxy_on_http_call_response(ROOT, token, answer ? 1 : 0, answer?.body.length ?? 0, 0),
    );
    this.answer = undefined;
  }

  setTickPeriod(period: number): void {
    this.alarm = period === 0 ? undefined : { period, dueAt: Date.now() + period, left: period };
  }

  post(call: Omit<Call, "token">): number {
    const token = this.#nextId();
    const timeout = Math.min(call.timeout, LONGEST_CALL);
    this.outbox.push({ ...call, token, timeout });
    this.deadlines.set(token, Date.now() + timeout);
    return token;
  }

  #nextId(): number {
    do this.#lastId = this.#lastId === LAST_ID ? ROOT + 1 : this.#lastId + 1;
    while (this.streams.has(this.#lastId));
    return this.#lastId;
  }

  #enter<Result>(context: number, call: (exports: Exports) => Result): Result | undefined {
    if (this.hasTrapped) return undefined;
    this.context = context;
    try {
      return call(this.#exports);
    } catch (fault) {
      this.hasTrapped = true;
      this.#setting.log(`levee: the module trapped, and the next request starts it afresh: ${fault}`, true);
      for (const stream of this.streams.values()) stream.decide(FAULT);
      this.streams.clear();
      this.deadlines.clear();
      this.outbox.length = 0;
      this.alarm = undefined;
      return undefined;
    }
  }
}
