// Limits on the messages of WebSockets.

import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";
import { WebSocket, WebSocketServer } from "ws";
import { send, until } from "./rig/client.mjs";
import { TOKEN } from "./rig/servers.mjs";
import { hourly, SCOPES, startCentralSite, startScopedSite, startSite } from "./rig/site.mjs";

/** @typedef {import("./rig/servers.mjs").Scope} Scope */

/** @type {(limit: number, fields?: object) => object} */
const messages = (limit, fields) => hourly(limit, { name: "chat", unit: "websocket_message", ...fields });
const numbers = (/** @type {number} */ count) => Array.from({ length: count }, (_, index) => String(index));
const STRICT = { scope: "central", strict: true, on_failure: "closed" };

/**
 * Notes what a socket receives, and how it is closed.
 * @param {WebSocket} socket
 */
function watch(socket) {
  /** @type {(string | Buffer)[]} */
  const heard = [];
  /** @type {string | undefined} */
  let close;
  socket.on("message", (data, isBinary) =>
    heard.push(isBinary ? /** @type {Buffer} */ (data) : String(data)),
  );
  socket.on("close", (code, reason) => (close = `${code} ${reason}`.trim()));
  return {
    socket,
    heard,
    hears: (/** @type {number} */ count) => until(`${count} messages are heard`, () => heard.length >= count),
    closed: () => until("the socket is closed", () => close).then(() => close),
  };
}

/** @type {(scope: Scope, site: { port: number }, path?: string) => Promise<ReturnType<typeof watch>>} */
async function connect(scope, site, path = "/origin") {
  const client = watch(
    new WebSocket(`ws://127.0.0.1:${site.port}${path}`, path === "/origin" ? ["chat"] : []),
  );
  scope.after(() => client.socket.terminate());
  await once(client.socket, "open");
  return client;
}

/** An origin that echoes each message. */
async function startOrigin(/** @type {Scope} */ scope) {
  const server = new WebSocketServer({ host: "127.0.0.1", port: 0, perMessageDeflate: true });
  await once(server, "listening");
  /** @type {ReturnType<typeof watch>[]} */
  const peers = [];
  server.on("connection", (socket) => {
    peers.push(watch(socket));
    socket.on("message", (data, binary) => socket.send(data, { binary }));
  });
  scope.after(() => {
    for (const { socket } of peers) socket.terminate();
    server.close();
  });
  const { port } = /** @type {import("node:net").AddressInfo} */ (server.address());
  const last = () => /** @type {ReturnType<typeof watch>} */ (peers.at(-1));
  return { last, changes: { services: { ORIGIN: `127.0.0.1:${port}` } } };
}

for (const scope of SCOPES) {
  test(`of a burst, the origin gets just the messages that fit, and both ends get 1008, in scope ${scope}`, async (t) => {
    const origin = await startOrigin(t);
    const site = await startScopedSite(t, scope, { policies: [messages(50)] }, origin.changes);
    const client = await connect(t, site);
    for (const text of numbers(2_000)) client.socket.send(text);
    assert.deepEqual(
      [await client.closed(), await origin.last().closed()],
      Array(2).fill("1008 rate_limited"),
    );
    assert.deepEqual([origin.last().heard, client.heard], [numbers(50), numbers(50)]);
    assert.deepEqual((await site.seen()).excesses, [{ client: "127.0.0.1", policy: "chat" }]);
    await until("nothing is left under waitUntil", async () => (await site.seen()).background === 0);
  });

  test(`fragments, compression, pings and the origin's messages cost nothing more, in scope ${scope}`, async (t) => {
    const origin = await startOrigin(t);
    const site = await startScopedSite(t, scope, { policies: [messages(3)] }, origin.changes);
    const client = await connect(t, site);
    assert.deepEqual([client.socket.protocol, client.socket.extensions], ["chat", "permessage-deflate"]);
    for (const text of numbers(10)) origin.last().socket.send(text);
    await client.hears(10);
    const [large, bytes] = ["é".repeat(200_000), Buffer.from([0, 255, 7])];
    client.socket.send("one ", { fin: false });
    client.socket.ping();
    client.socket.send("message");
    client.socket.send(large);
    client.socket.send(bytes);
    client.socket.close(4_000, "bye");
    assert.deepEqual([await client.closed(), await origin.last().closed()], Array(2).fill("4000 bye"));
    assert.deepEqual(origin.last().heard, ["one message", large, bytes]);
  });

  test(`each connection has its own count under that key, with a handler that answers itself, in scope ${scope}`, async (t) => {
    const site = await startScopedSite(t, scope, { policies: [messages(2, { key: "connection" })] });
    for (const client of [await connect(t, site, "/"), await connect(t, site, "/")]) {
      for (const text of numbers(3)) client.socket.send(text);
      assert.deepEqual([await client.closed(), client.heard], ["1008 rate_limited", ["heard 0", "heard 1"]]);
    }
  });
}

test("an account's messages are counted across sockets and isolates", async (t) => {
  const site = await startCentralSite(t, { policies: [messages(3, STRICT)] });
  const texts = { LEVEE_LIMITER: `http://${site.limiter.address}`, LEVEE_TOKEN: TOKEN };
  const other = await startSite(t, site.policy, { texts });
  const clients = [await connect(t, site, "/"), await connect(t, site, "/"), await connect(t, other, "/")];
  for (const client of clients) client.socket.send("first");
  for (const client of clients) await client.hears(1);
  for (const client of clients) client.socket.send("second");
  for (const client of clients)
    assert.deepEqual([await client.closed(), client.heard.length], ["1008 rate_limited", 1]);
});

test("the client gets its Close even if the origin never answers one", async (t) => {
  const origin = await startOrigin(t);
  const site = await startSite(t, { policies: [messages(1)] }, origin.changes);
  const client = await connect(t, site);
  origin.last().socket.pause();
  for (const text of numbers(2)) client.socket.send(text);
  assert.equal(await client.closed(), "1008 rate_limited");
});

test("when either end closes or vanishes, the other is closed and the permit is freed", async (t) => {
  const origin = await startOrigin(t);
  const policies = [messages(9), { algorithm: "concurrency", limit: 1, ttl: "1h" }];
  const site = await startSite(t, { policies }, origin.changes);
  const isFree = async () => (await send(site.port, "/", { method: "HEAD" })).status === 200;
  for (const ending of ["origin closes", "origin vanishes", "client closes", "client vanishes"]) {
    const client = await connect(t, site);
    assert.equal(await isFree(), false);
    const [first, second] = ending.startsWith("origin") ? [origin.last(), client] : [client, origin.last()];
    if (ending.endsWith("closes")) first.socket.close();
    else first.socket.terminate();
    const close = await second.closed();
    assert.match(String(close), ending.endsWith("closes") ? /^1005$/ : /^10(06|11|13)/, ending);
    await until(`the permit is free after the ${ending}`, isFree);
  }
});

test("a live block closes an open socket", async (t) => {
  const site = await startCentralSite(t, { policies: [messages(1_000_000)] });
  const [busy, quiet] = [await connect(t, site, "/"), await connect(t, site, "/")];
  await site.limiter.command("block 127.0.0.1");
  const chatter = setInterval(() => busy.socket.send("hi"), 50);
  t.after(() => clearInterval(chatter));
  assert.deepEqual([await busy.closed(), await quiet.closed()], Array(2).fill("1008 denied"));
});

test("a shadow policy reports, and closes nothing", async (t) => {
  const site = await startSite(t, { policies: [messages(1, { mode: "shadow" })] });
  const client = await connect(t, site, "/");
  for (const text of numbers(3)) client.socket.send(text);
  await client.hears(3);
  assert.equal((await site.seen()).excesses[0]?.shadow, "chat");
});

test("a socket gets 1013 if too much waits for the limiter, if that is down, or if the module traps", async (t) => {
  const site = await startCentralSite(t, { policies: [messages(99, STRICT)] });
  const [flooded, trapped] = [await connect(t, site, "/"), await connect(t, site, "/")];
  site.sluice.shut();
  for (const _ of numbers(11)) flooded.socket.send(Buffer.alloc(1_000_000));
  assert.deepEqual([await flooded.closed(), flooded.heard], ["1013 limiter_unavailable", []]);
  site.sluice.open();

  await send(site.port, "/?trap");
  assert.equal(await trapped.closed(), "1013 limiter_unavailable");

  const stranded = await connect(t, site, "/");
  await site.limiter.stop();
  stranded.socket.send("hi");
  assert.deepEqual([await stranded.closed(), stranded.heard], ["1013 limiter_unavailable", []]);
});
