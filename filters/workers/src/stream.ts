import { clientAddress } from "./address.js";
import type { Pairs } from "./pairs.js";
import type { Reply } from "./reply.js";
import { requestHeaders } from "./request-headers.js";

/** What the module says of a request that went over a limit. Keys and other secrets appear only as hashes. */
export interface Excess {
  /** The policy that refused it. */
  policy?: string;
  /** The policies that would have, separated by commas. */
  shadow?: string;
  /** Who was counted. */
  client?: string;
}

/** A null value removes the header. */
export type Edit = [name: string, value: string | null];

/** One request as the module sees it. */
export class Stream {
  readonly hasBody: boolean;
  /** Whether it asks for an upgrade, as to a WebSocket. */
  readonly isHandshake: boolean;
  readonly requestEdits: Edit[] = [];
  readonly responseEdits: Edit[] = [];
  verdict: "pending" | "forward" | Reply = "pending";
  excess: Excess | undefined;
  /** Set only while the module looks at it. */
  response: Response | undefined;
  /** The piece of a body that the module is looking at, and may replace. */
  chunk: Uint8Array | undefined;
  /** Whether the module has stopped a WebSocket's frames, which stay in `chunk` until it resumes them. */
  isPaused = false;
  /** Whether the module has asked for the stream to be ended at once. */
  isReset = false;
  /** Tells a request that waits that the module has acted on it, as with a verdict. */
  onNews: (() => void) | undefined;
  #request: Request | undefined;
  #address: string | undefined;
  #headers: Pairs | undefined;

  constructor(request: Request) {
    this.#request = request;
    this.hasBody = request.body !== null;
    this.isHandshake = request.headers.has("upgrade") && request.method === "GET";
  }

  get address(): string | undefined {
    this.#address ??= this.#request && clientAddress(this.#request);
    return this.#address;
  }

  get headers(): Pairs {
    this.#headers ??= this.#request && requestHeaders(this.#request);
    return this.#headers ?? [];
  }

  /**
   * The module decides a waiting request, or looks at a WebSocket again, while another request runs.
   * That must not touch this one's objects.
   */
  detach(): void {
    const isWaiting = this.verdict === "pending";
    this.#address = isWaiting || this.isHandshake ? this.address : undefined;
    this.#headers = isWaiting ? this.headers : undefined;
    this.#request = undefined;
  }

  decide(verdict: "forward" | Reply): void {
    if (this.verdict !== "pending") return;
    this.verdict = verdict;
    this.onNews?.();
  }
}
