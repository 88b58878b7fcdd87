import { Guest } from "./guest.js";
import type { Setting } from "./imports.js";
import { SharedData } from "./shared-data.js";

/** What no Worker has: a view of connections, verified JWTs, names in certificates, gRPC, trailers, and idle time. */
const LACKS = "connections,claims,certificates,grpc,trailers,uptime";

/** A policy file that the module has accepted, with the counters that its instances share. */
export class Plugin {
  readonly #setting: Setting;

  /** Throws unless the file can be enforced here. */
  constructor(policy: string | object, name: string) {
    const text = typeof policy === "string" ? policy : (JSON.stringify(policy) ?? "");
    const flags = compatibilityFlags();
    const lacks = flags.enable_request_signal === true ? LACKS : `${LACKS},disconnects`;
    this.#setting = {
      policy: new TextEncoder().encode(text),
      properties: new Map([
        ["levee\0host_lacks", lacks],
        ["xds\0node\0id", name],
        ["plugin_name", "levee"],
      ]),
      shared: new SharedData(),
      fillRandom: (bytes) => crypto.getRandomValues(bytes),
      log: (line, isError) => (isError ? console.error(line) : console.warn(line)),
    };
    const faults = this.#rehearse();
    if (faults) throw new Error(faults);
    // Without it, a request that another one wakes would go on under that one's I/O.
    if (flags.handle_cross_request_promise_resolution !== true) {
      throw new Error("levee: the Worker needs a compatibility date of 2024-10-14 or later");
    }
  }

  /** Needs a request to be running, for the clock and randomness. */
  start(): Guest {
    const guest = new Guest(this.#setting);
    if (!guest.configure()) throw new Error("levee: the module did not start. The lines before this say why");
    return guest;
  }

  /**
   * Tries the file on an instance that is thrown away, and returns its faults. That works in global
   * scope, which has no randomness, so a bad file stops the deployment and no request meets it.
   */
  #rehearse(): string | undefined {
    const faults: string[] = [];
    const guest = new Guest({
      ...this.#setting,
      shared: new SharedData(),
      fillRandom: (bytes) => bytes.fill(1),
      log: (line, isError) => isError && faults.push(line),
    });
    return guest.configure() ? undefined : faults.join("\n") || "levee: policy file rejected";
  }
}

function compatibilityFlags(): Cloudflare["compatibilityFlags"] {
  return (globalThis as { Cloudflare?: Cloudflare }).Cloudflare?.compatibilityFlags ?? {};
}
