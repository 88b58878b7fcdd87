/** A script's stream may give a huge chunk, and the module's memory never shrinks. So it is cut to this. */
const LARGEST = 64 * 1024;

/** Takes a chunk, or nothing for the body's end, and gives the bytes that go on in its place. */
export type Filter = (chunk: Uint8Array | undefined) => Uint8Array;

/** Reads a body, with a look at each chunk before it is taken. */
export class Chunks {
  readonly #reader: ReadableStreamDefaultReader;
  #uncut: Uint8Array = new Uint8Array(0);
  #next: Promise<Uint8Array | undefined> | undefined;

  constructor(body: ReadableStream) {
    this.#reader = body.getReader();
  }

  /** Gives the same chunk until `advance` is called, and nothing at the body's end. */
  peek(): Promise<Uint8Array | undefined> {
    this.#next ??= this.#read();
    return this.#next;
  }

  advance(): void {
    this.#next = undefined;
  }

  cancel(): void {
    // A body that has failed cannot be cancelled, and need not be.
    this.#reader.cancel().catch(() => {});
  }

  /**
   * Gives the rest of the body, behind the bytes in `start`. It reads only as fast as it is read.
   * `onEnd` is called when the body ends, fails or is cancelled.
   */
  relay(start: Uint8Array[], filter: Filter, onEnd?: () => void): ReadableStream {
    const pull = async (output: ReadableStreamDefaultController) => {
      let bytes = start.shift();
      while (!bytes?.length) {
        const chunk = await this.peek();
        this.advance();
        bytes = filter(chunk);
        if (chunk) continue;
        if (bytes.length > 0) output.enqueue(bytes);
        output.close();
        return onEnd?.();
      }
      output.enqueue(bytes);
    };
    const stop = () => {
      this.cancel();
      onEnd?.();
    };
    const pullOrStop = (output: ReadableStreamDefaultController) =>
      pull(output).catch((fault) => {
        output.error(fault);
        stop();
      });
    return new ReadableStream({ pull: pullOrStop, cancel: stop }, { highWaterMark: 0 });
  }

  async #read(): Promise<Uint8Array | undefined> {
    while (this.#uncut.length === 0) {
      const { done, value } = await this.#reader.read();
      if (done) return undefined;
      this.#uncut = asBytes(value);
    }
    const chunk = this.#uncut.subarray(0, LARGEST);
    this.#uncut = this.#uncut.subarray(LARGEST);
    return chunk;
  }
}

function asBytes(value: unknown): Uint8Array {
  if (ArrayBuffer.isView(value)) return new Uint8Array(value.buffer, value.byteOffset, value.byteLength);
  if (value instanceof ArrayBuffer) return new Uint8Array(value);
  throw new TypeError("levee: a body's stream gave something other than bytes");
}
