import { Chunks } from "./chunks.js";
import type { Passage } from "./passage.js";

/** A request's body that the module reads. Nothing of it leaves here before the request is admitted. */
export class Upload {
  readonly #passage: Passage;
  readonly #chunks: Chunks;
  /** The runtime makes no GET or HEAD with a body. So a copy is read, and the request keeps its own. */
  readonly #isCopy: boolean;
  /** What the module has seen, as it has left it. */
  readonly #held: Uint8Array[] = [];
  #isComplete = false;

  /** The request must have a body. */
  constructor(request: Request, passage: Passage) {
    this.#passage = passage;
    this.#isCopy = request.method === "GET" || request.method === "HEAD";
    this.#chunks = new Chunks((this.#isCopy ? request.clone() : request).body as ReadableStream);
  }

  /** Shows the module as much of the body as it needs for its verdict. Rejects if the body breaks off. */
  async show(): Promise<void> {
    while (!this.#isComplete && this.#passage.interest.awaitsBody) {
      const chunk = await this.#chunks.peek();
      // The module may have lost patience meanwhile.
      if (!this.#passage.interest.awaitsBody) return;
      this.#chunks.advance();
      this.#isComplete = chunk === undefined;
      const bytes = this.#passage.showRequestChunk(chunk);
      if (bytes.length > 0) this.#held.push(bytes);
    }
  }

  /**
   * The body for the handler, or nothing if the request can keep its own. `length` is the value of
   * Content-Length after the module's edits.
   */
  release(length: string | null): Blob | ReadableStream | undefined {
    if (this.#isCopy) {
      this.#chunks.cancel();
      return undefined;
    }
    const held = this.#held.splice(0);
    if (this.#isComplete) return new Blob(held);
    const body = this.#chunks.relay(held, (chunk) => this.#passage.showRequestChunk(chunk));
    // The runtime's fetch takes a length only from this stream, and some origins take no chunked request.
    const isSized = length !== null && /^\d{1,15}$/.test(length);
    return body.pipeThrough(isSized ? new FixedLengthStream(Number(length)) : new IdentityTransformStream());
  }
}
