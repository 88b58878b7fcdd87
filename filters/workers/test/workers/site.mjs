// A Worker behind Levee, inside a shell that lets tests watch it and cause what Cloudflare would.

import { withLevee } from "levee-workers";
import policy from "./levee.json";

/** @typedef {{ LEVEE_LIMITER?: string | Fetcher, ORIGIN: Fetcher, FROZEN?: string }} Env */

export const seen = {
  arrived: 0,
  cancelled: 0,
  /** @type {string[]} */
  handled: [],
  /** @type {import("levee-workers").Excess[]} */
  excesses: [],
  /** Promises under waitUntil that have not settled. */
  background: 0,
  /** The most calls to the limiter that one request has made. */
  mostCalls: 0,
  /** How many chunks of a body the module has been shown. */
  chunks: 0,
};

const clock = Date.now;
/** @type {number | undefined} */
let frozenAt;
/** @type {((size: number) => number) | undefined} */
let allocate;
let isTrapSet = false;

Date.now = () => frozenAt ?? clock();

// The module reads the clock in each callback. Asking it for 4 GiB just then makes it trap for real.
const Instance = WebAssembly.Instance;
WebAssembly.Instance = class extends Instance {
  constructor(/** @type {WebAssembly.Module} */ module, /** @type {any} */ imports) {
    const now = imports.env.proxy_get_current_time_nanoseconds;
    imports.env.proxy_get_current_time_nanoseconds = (/** @type {number} */ at) => {
      if (!isTrapSet) return now(at);
      isTrapSet = false;
      return allocate?.(-1);
    };
    const read = imports.env.proxy_get_buffer_bytes;
    imports.env.proxy_get_buffer_bytes = (/** @type {number} */ kind, /** @type {number[]} */ ...rest) => {
      if (kind <= 1) seen.chunks += 1;
      return read(kind, ...rest);
    };
    super(module, imports);
    allocate = /** @type {any} */ (this.exports).malloc;
  }
};

const limited = withLevee(
  { policy, onExcess: (excess) => seen.excesses.push(excess) },
  {
    fetch(request, /** @type {Env} */ env) {
      const { pathname, searchParams } = new URL(request.url);
      seen.handled.push(pathname);
      if (pathname.startsWith("/origin")) return env.ORIGIN.fetch(request);
      if (pathname === "/throw") throw new Error("the handler failed");
      if (request.headers.get("upgrade") === "websocket") {
        const { 0: client, 1: server } = new WebSocketPair();
        server.accept();
        server.addEventListener("message", ({ data }) => server.send(`heard ${data}`));
        return new Response(null, { status: 101, webSocket: client });
      }
      const status = Number(searchParams.get("status") ?? 200);
      return Response.json(Object.fromEntries(request.headers), { status, headers: [...searchParams] });
    },
  },
);

/** @type {ExportedHandler<Env>} */
export default {
  fetch(request, env, context) {
    const { pathname, searchParams } = new URL(request.url);
    if (env.FROZEN) frozenAt ??= clock();
    if (pathname === "/_advance") frozenAt = Date.now() + Number(searchParams.get("by"));
    if (pathname.startsWith("/_")) return Response.json(seen);

    seen.arrived += 1;
    isTrapSet = searchParams.has("trap");
    request.signal.addEventListener("abort", () => {
      seen.cancelled += 1;
    });
    // A request that is killed, as for using too much CPU, gets no notice and loses its background work.
    const isDoomed = searchParams.has("doomed");
    const waitUntil = (/** @type {Promise<unknown>} */ work) => {
      if (isDoomed) return;
      seen.background += 1;
      context.waitUntil(work.finally(() => (seen.background -= 1)));
    };
    let calls = 0;
    const limiter = env.LEVEE_LIMITER;
    const fetch = (/** @type {string} */ url, /** @type {RequestInit} */ init) => {
      seen.mostCalls = Math.max(seen.mostCalls, ++calls);
      return /** @type {Fetcher} */ (limiter).fetch(url, init);
    };
    return limited.fetch(
      isDoomed ? /** @type {typeof request} */ (new Request(request, { signal: null })) : request,
      /** @type {Env} */ ({ ...env, LEVEE_LIMITER: typeof limiter === "object" ? { fetch } : limiter }),
      /** @type {ExecutionContext} */ ({ waitUntil }),
    );
  },
};
