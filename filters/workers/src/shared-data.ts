interface Entry {
  value: Uint8Array;
  version: number;
}

/** The module's counters. They outlive its instances, and end with the isolate. */
export class SharedData {
  readonly #entries = new Map<string, Entry>();

  get(key: string): Entry | undefined {
    return this.#entries.get(key);
  }

  /** As in Envoy, a missing key takes any version, and version 0 overwrites. */
  swap(key: string, value: Uint8Array, version: number): boolean {
    const current = this.#entries.get(key)?.version;
    if (current !== undefined && version !== 0 && version !== current) return false;
    this.#entries.set(key, { value, version: ((current ?? 0) % 0x3fff_ffff) + 1 });
    return true;
  }
}
