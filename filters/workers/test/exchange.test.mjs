import assert from "node:assert/strict";
import { once } from "node:events";
import { request } from "node:http";
import { test } from "node:test";
import { gunzipSync, gzipSync } from "node:zlib";
import { begin, send, statuses, until } from "./rig/client.mjs";
import { startServer } from "./rig/servers.mjs";
import { hourly, startSite } from "./rig/site.mjs";

const ONE_SLOT = { algorithm: "concurrency", limit: 1, ttl: "1h" };

test("answers advertise the limit, and a refusal never reaches the handler", async (t) => {
  const site = await startSite(t, { policies: [hourly(1, { name: "api", advertise: true })] });
  const admitted = await send(site.port, "/a?x-ratelimit-limit=7");
  assert.equal(admitted.headers["x-ratelimit-limit"], "1");
  const refused = await send(site.port, "/b");
  assert.deepEqual([refused.status, JSON.parse(refused.body).error], [429, "rate_limited"]);
  const grpc = await send(site.port, "/c", {
    method: "POST",
    headers: { "content-type": "application/grpc" },
  });
  assert.deepEqual([grpc.status, grpc.headers["grpc-status"], grpc.body], [200, "8", ""]);
  const { handled, excesses } = await site.seen();
  assert.deepEqual(handled, ["/a"]);
  assert.deepEqual(excesses[0], { client: "127.0.0.1", policy: "api" });
});

test("the handler sees Levee's tag and never a client's", async (t) => {
  const site = await startSite(t, { policies: [hourly(1, { name: "soft", action: "tag" })] });
  const tag = async () => {
    const answer = await send(site.port, "/", { headers: { "x-levee-exceeded": "forged" } });
    return JSON.parse(answer.body)["x-levee-exceeded"];
  };
  assert.deepEqual([await tag(), await tag()], [undefined, "soft"]);
});

test("an answer's status and cost header settle the charge", async (t) => {
  const guard = hourly(1, { route: "/login", count: { status: [401] } });
  const tokens = hourly(10, { route: "/model", cost: { response_header: "x-cost" } });
  const site = await startSite(t, { policies: [guard, tokens] });
  const logins = ["/login", "/login?status=401", "/login"].map((path) => ({ path }));
  assert.deepEqual(await statuses(site.port, logins), [200, 401, 429]);
  assert.equal((await send(site.port, "/model?x-cost=10")).headers["x-cost"], undefined);
  assert.equal((await send(site.port, "/model")).status, 429);
});

test("a decoy after a key earns no fresh counter, though the runtime joins repeats", async (t) => {
  const keyed = (/** @type {string} */ path, /** @type {string} */ key) => hourly(1, { route: path, key });
  const origin = await startServer(t, (call, answer) => answer.end(call.headers.authorization));
  const policies = [keyed("/h", "header:x-user"), keyed("/c", "cookie:id"), keyed("/a", "header:user-agent")];
  const site = await startSite(t, { policies }, { services: { ORIGIN: origin } });
  /** @type {(path: string, ...headers: string[]) => any} */
  const raw = (path, ...headers) => ({ path, headers: ["host", "site", ...headers] });
  const requests = [
    raw("/h", "x-user", "\u00e9"),
    raw("/h", "x-user", "\u00e9"),
    raw("/h", "x-user", "\u00e9", "x-user", "decoy"),
    raw("/c", "cookie", "id=7"),
    raw("/c", "cookie", "a=1", "cookie", "id=7"),
    raw("/a", "user-agent", "Browser (KHTML, like Gecko)"),
  ];
  assert.deepEqual(await statuses(site.port, requests), [200, 429, 400, 200, 429, 200]);
  const twice = raw("/origin", "authorization", "a", "authorization", "decoy");
  assert.equal((await send(site.port, twice.path, twice)).body, "a, decoy");
});

test("a slot is held until the body ends, fails or is cancelled", async (t) => {
  /** @type {import("node:http").ServerResponse[]} */
  const downloads = [];
  const origin = await startServer(t, (call, answer) => {
    downloads.push(answer);
    if (call.url !== "/origin/silent") answer.write("first");
  });
  const site = await startSite(t, { policies: [ONE_SLOT] }, { services: { ORIGIN: origin } });
  const isFree = async () => (await send(site.port, "/", { method: "HEAD" })).status === 200;

  const finished = begin(site.port, "/origin");
  await finished.head;
  assert.equal(await isFree(), false);
  downloads[0]?.end(" and last");
  assert.equal((await finished.answer).body, "first and last");
  await until("the finished download frees its slot", isFree);

  const broken = begin(site.port, "/origin");
  await broken.head;
  downloads[1]?.destroy();
  await assert.rejects(broken.answer);
  await until("the broken download frees its slot", isFree);

  for (const path of ["/origin", "/origin/silent"]) {
    const [before, cancelled] = [downloads.length, begin(site.port, path)];
    await until("the origin has the request", () => downloads.length > before);
    if (path === "/origin") await cancelled.head;
    assert.equal(await isFree(), false);
    cancelled.cancel();
    await until(`leaving ${path} frees its slot`, isFree);
  }

  await until("the origin is let go", () => downloads.every((download) => download.closed));
  await until("nothing is left under waitUntil", async () => (await site.seen()).background === 0);

  assert.deepEqual(await statuses(site.port, [{ path: "/throw" }, { path: "/" }]), [500, 200]);
});

test("a body that is followed is sent in chunks, and keeps its encoding", async (t) => {
  const text = "compressible ".repeat(1_000);
  const origin = await startServer(t, (call, answer) => {
    if (call.url === "/origin/gzip") answer.setHeader("content-encoding", "gzip").end(gzipSync(text));
    else answer.end(text);
  });
  const site = await startSite(
    t,
    { policies: [{ ...ONE_SLOT, limit: 9 }] },
    { services: { ORIGIN: origin } },
  );
  const plain = await send(site.port, "/origin");
  assert.deepEqual([plain.headers["content-length"], plain.body], [undefined, text]);
  const packed = await send(site.port, "/origin/gzip", { headers: { "accept-encoding": "gzip" } });
  assert.equal(gunzipSync(packed.bytes).toString(), text);
});

test("a WebSocket passes through with Levee's headers, and its upgrade is counted", async (t) => {
  const site = await startSite(t, { policies: [hourly(1, { advertise: true }), ONE_SLOT] });
  const headers = {
    connection: "upgrade",
    upgrade: "websocket",
    "sec-websocket-version": "13",
    "sec-websocket-key": Buffer.alloc(16).toString("base64"),
  };
  const upgrade = request({ host: "127.0.0.1", port: site.port, headers }).end();
  const [response, socket] = await once(upgrade, "upgrade");
  assert.equal(response.headers["x-ratelimit-remaining"], "0");
  // A text frame of two bytes, with a mask of zeros.
  socket.write(Buffer.from([0x81, 0x82, 0, 0, 0, 0, ...Buffer.from("hi")]));
  const [frame] = await once(socket, "data");
  assert.equal(frame.subarray(2).toString(), "heard hi");
  socket.destroy();
  assert.equal((await send(site.port, "/", { headers })).status, 429);
});
