// Measures the CPU that Levee adds on workerd when it reads a body, or counts a WebSocket's messages.

import { once } from "node:events";
import { Agent } from "node:http";
import { join } from "node:path";
import { WebSocket } from "ws";
import { PACKAGE } from "../scripts/build.mjs";
import { send } from "../test/rig/client.mjs";
import { startWorkerd } from "../test/rig/workerd.mjs";
import { CONNECTIONS, compare, EACH } from "./rounds.mjs";

/** @typedef {(port: number, bytes: number) => Promise<(index: number) => Promise<void>>} Load */

const MEASURING = 8_000;

/** @param {object} fields */
const limited = (fields) => ({ policies: [{ route: "/", limit: 1_000_000_000, window: "1m", ...fields }] });

/** @type {Load} */
async function bodies(port, bytes) {
  const body = JSON.stringify({ padding: "x".repeat(bytes), user: "ann" });
  const headers = { "content-type": "application/json" };
  const options = { method: "POST", body, headers, agent: new Agent({ keepAlive: true }) };
  return async () => {
    for (let sent = 0; sent < EACH; sent++) {
      const response = await send(port, "/", options);
      if (response.body !== String(body.length)) throw new Error(`a body got ${response.status}`);
    }
  };
}

/** @type {Load} */
async function messages(port, bytes) {
  const sockets = Array.from({ length: CONNECTIONS }, () => new WebSocket(`ws://127.0.0.1:${port}/`));
  await Promise.all(sockets.map((socket) => once(socket, "open")));
  const message = "x".repeat(bytes);
  return async (index) => {
    const socket = /** @type {WebSocket} */ (sockets[index]);
    for (let sent = 0; sent < EACH; sent++) {
      socket.send(message);
      await once(socket, "message");
    }
  };
}

/** @type {(what: string, load: Load, bytes: number, fields: object) => Promise<void>} */
async function measure(what, load, bytes, fields) {
  const files = { "Bare Worker": {}, "Per address": limited({}), [`Each ${what}`]: limited(fields) };
  const variants = [];
  for (const [name, policy] of Object.entries(files)) {
    const worker = await startWorkerd({ script: join(PACKAGE, "bench", "echo.mjs"), policy });
    variants.push({ ...worker, name, client: await load(worker.port, bytes) });
  }
  await compare(`${what} of ${bytes} bytes`, variants, MEASURING);
  await Promise.all(variants.map((variant) => variant.stop()));
}

for (const bytes of [1_000, 10_000]) {
  await measure("body", bodies, bytes, { key: "body:user" });
  await measure("message", messages, bytes, { unit: "websocket_message" });
}
