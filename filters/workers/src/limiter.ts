// Carries the module's calls to `levee serve`.

import type { Pairs } from "./pairs.js";

/** The bindings that Levee reads from a Worker's `env`. */
export interface LeveeEnv {
  /** The limiter's URL, or a service binding that leads to it. */
  LEVEE_LIMITER?: string | Pick<Fetcher, "fetch">;
  /** The limiter's token, as a secret. */
  LEVEE_TOKEN?: string;
}

export interface Call {
  token: number;
  headers: Pairs;
  body: Uint8Array;
  timeout: number;
}

export interface Answer {
  status: number;
  body: Uint8Array;
}

/** Envoy's words for a call that never left, which tell the module that it may charge its requests later. */
export const NEVER_SENT: Answer = { status: 503, body: new TextEncoder().encode("no healthy upstream") };

const FITS_A_HEADER = /^[!-~]+$/;
const WEB_URL = /^https?:\/\/[^/]/i;

let hasAdvised = false;

/** Gives nothing for a call that may have arrived: fetch does not tell a refused connection from a cut one. */
export async function send(call: Call, env: LeveeEnv): Promise<Answer | undefined> {
  const limiter = env.LEVEE_LIMITER;
  if (typeof limiter === "string" ? !WEB_URL.test(limiter) : typeof limiter?.fetch !== "function") {
    if (!hasAdvised) {
      console.error(
        "levee: the policy file needs a limiter. Set LEVEE_LIMITER to its URL or a service binding",
      );
    }
    hasAdvised = true;
    return NEVER_SENT;
  }
  const pseudo = (wanted: string) => call.headers.find(([name]) => name === wanted)?.[1];
  const headers = call.headers.filter(([name]) => !name.startsWith(":"));
  // Read for each call and not given to the module, since an isolate can outlive a change of secret.
  const token = typeof env.LEVEE_TOKEN === "string" ? env.LEVEE_TOKEN.trim() : "";
  if (FITS_A_HEADER.test(token)) headers.push(["authorization", `Bearer ${token}`]);
  const deadline = new AbortController();
  const timer = setTimeout(() => deadline.abort(), call.timeout);
  // Following a redirect would take the token elsewhere.
  const init = { method: pseudo(":method"), headers, body: call.body, redirect: "manual" as const };
  try {
    const response = await (typeof limiter === "object" ? limiter : globalThis).fetch(
      (typeof limiter === "string" ? limiter.replace(/\/+$/, "") : "http://levee") + pseudo(":path"),
      { ...init, signal: deadline.signal },
    );
    return { status: response.status, body: new Uint8Array(await response.arrayBuffer()) };
  } catch {
    return undefined;
  } finally {
    clearTimeout(timer);
  }
}
