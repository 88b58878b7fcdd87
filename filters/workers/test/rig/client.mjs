import { request } from "node:http";
import { setTimeout as sleep } from "node:timers/promises";

/**
 * With `isOpen`, the test sends the rest of the body itself.
 * @typedef {import("node:http").RequestOptions & { body?: string | Buffer, isOpen?: boolean }} Options
 */
/** @typedef {import("node:http").IncomingMessage} Incoming */

/** It only turns a hang into a failure. */
const PATIENCE = 30_000;

/**
 * Starts a request on a connection of its own.
 * @param {number} port
 * @param {string} path
 * @param {Options} [options]
 */
export function begin(port, path, { body, isOpen, ...options } = {}) {
  const sent = request({ host: "127.0.0.1", port, path, agent: false, ...options });
  sent.setTimeout(PATIENCE, () => sent.destroy(new Error(`no answer to ${path}`)));
  /** @type {Promise<Incoming>} */
  const head = new Promise((resolve, reject) => sent.on("response", resolve).on("error", reject));
  if (isOpen) sent.write(body ?? "");
  else sent.end(body);
  /** @type {Buffer[]} */
  const chunks = [];
  const answer = head.then(async (response) => {
    for await (const chunk of response) chunks.push(chunk);
    const bytes = Buffer.concat(chunks);
    return { status: response.statusCode, headers: response.headers, bytes, body: bytes.toString() };
  });
  // A cancelled request fails, and nobody waits for it.
  answer.catch(() => {});
  const received = () => Buffer.concat(chunks).toString();
  return { sent, head, answer, received, cancel: () => void sent.socket?.resetAndDestroy() };
}

/** @type {(port: number, path: string, options?: Options) => ReturnType<typeof begin>["answer"]} */
export const send = (port, path, options) => begin(port, path, options).answer;

/**
 * The statuses of requests that are sent one after another.
 * @param {number} port
 * @param {Options[]} requests
 */
export async function statuses(port, requests) {
  const seen = [];
  for (const options of requests) seen.push((await send(port, options.path ?? "/", options)).status);
  return seen;
}

/**
 * @param {string} what
 * @param {() => unknown} holds
 */
export async function until(what, holds) {
  const deadline = Date.now() + PATIENCE;
  while (!(await holds())) {
    if (Date.now() > deadline) throw new Error(`gave up waiting until ${what}`);
    await sleep(10);
  }
}
