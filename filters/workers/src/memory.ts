const encoder = new TextEncoder();
const decoder = new TextDecoder();

/** Up to this length, a loop in JavaScript costs less than a call into the runtime's decoder. */
const SHORT = 64;

/** Moves values in and out of the module's memory. */
export class Memory {
  readonly #memory: WebAssembly.Memory;
  readonly #allocate: (size: number) => number;
  #bytes = new Uint8Array(0);
  #words = new DataView(this.#bytes.buffer);

  constructor(memory: WebAssembly.Memory, allocate: (size: number) => number) {
    this.#memory = memory;
    this.#allocate = allocate;
  }

  /** Valid only until the module runs again. */
  view(at: number, length: number): Uint8Array {
    return this.#current().subarray(at, at + length);
  }

  copy(at: number, length: number): Uint8Array {
    return this.#current().slice(at, at + length);
  }

  /** One character for each byte, so that different bytes never give the same string. */
  key(at: number, length: number): string {
    const bytes = this.#current();
    let key = "";
    for (let index = at; index < at + length; index++) key += String.fromCharCode(bytes[index] ?? 0);
    return key;
  }

  text(at: number, length: number): string {
    const bytes = this.view(at, length);
    const isPlain = length <= SHORT && bytes.every((byte) => byte < 0x80);
    return isPlain ? this.key(at, length) : decoder.decode(bytes);
  }

  setU32(at: number, value: number): void {
    this.#current();
    this.#words.setUint32(at, value, true);
  }

  setU64(at: number, value: bigint): void {
    this.#current();
    this.#words.setBigUint64(at, value, true);
  }

  /** Puts a value in memory that the module then owns, and tells it where. */
  give(value: Uint8Array | string, addressAt: number, lengthAt: number): void {
    const bytes = typeof value === "string" ? encoder.encode(value) : value;
    const address = bytes.length === 0 ? 0 : this.#allocate(bytes.length);
    this.#current().set(bytes, address);
    this.setU32(addressAt, address);
    this.setU32(lengthAt, bytes.length);
  }

  /** Growing the memory empties every view of it. */
  #current(): Uint8Array {
    if (this.#bytes.length === 0) {
      this.#bytes = new Uint8Array(this.#memory.buffer);
      this.#words = new DataView(this.#memory.buffer);
    }
    return this.#bytes;
  }
}
