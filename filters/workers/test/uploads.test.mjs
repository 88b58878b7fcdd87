// Policies that read a request's body.

import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "node:test";
import { gzipSync } from "node:zlib";
import { PACKAGE } from "../scripts/build.mjs";
import { begin, send, statuses, until } from "./rig/client.mjs";
import { startServer } from "./rig/servers.mjs";
import { hourly, SCOPES, startCentralSite, startScopedSite, startSite } from "./rig/site.mjs";

const PER_USER = hourly(2, { name: "user", route: ["/", "/origin"], key: "body:user" });

/** @type {(body: string | Buffer, headers?: Record<string, string>, path?: string) => import("./rig/client.mjs").Options} */
const post = (body, headers, path = "/origin") => ({ method: "POST", path, body, headers });

/**
 * An origin that notes each request as it starts, and answers with its body.
 * @param {import("./rig/servers.mjs").Scope} scope
 */
async function startEcho(scope) {
  /** @type {import("node:http").IncomingHttpHeaders[]} */
  const calls = [];
  const ORIGIN = await startServer(scope, async (call, answer) => {
    calls.push(call.headers);
    answer.end(Buffer.concat(await call.toArray()));
  });
  return { calls, changes: { services: { ORIGIN } } };
}

for (const scope of SCOPES) {
  test(`one user name is one counter however it is sent, in scope ${scope}`, async (t) => {
    const origin = await startEcho(t);
    const site = await startScopedSite(t, scope, { policies: [PER_USER] }, origin.changes);
    const form = { "content-type": "application/x-www-form-urlencoded" };
    const requests = [
      post('{"user": "ann"}'),
      post("user=%41nn", form),
      post('{"user": "ann"}', { "transfer-encoding": "chunked" }),
      { ...post('{"user": "ann"}', { "content-length": "15" }), method: "GET" },
      post('{"user": "bob"}'),
      post('{"user": "bob", "user": "eve"}'),
      post(gzipSync('{"user": "bob"}'), { "content-encoding": "gzip" }),
      post(""),
      { path: "/origin" },
    ];
    assert.deepEqual(await statuses(site.port, requests), [200, 200, 429, 429, 200, 400, 415, 200, 200]);
    assert.deepEqual([origin.calls.length, (await site.seen()).handled.length], [5, 5]);
  });

  test(`a body reaches the handler only once it is admitted, and then whole, in scope ${scope}`, async (t) => {
    const origin = await startEcho(t);
    const site = await startScopedSite(t, scope, { policies: [PER_USER] }, origin.changes);
    const body = JSON.stringify({
      padding: Array.from({ length: 100_000 }, (_, index) => index),
      user: "ann",
    });
    const slow = begin(site.port, "/origin", { ...post(body.slice(0, 300_000)), isOpen: true });
    await until("the module reads", async () => (await site.seen()).chunks > 1);
    assert.deepEqual((await site.seen()).handled, []);
    slow.sent.end(body.slice(300_000));
    assert.equal((await slow.answer).body, body);
    assert.equal(origin.calls[0]?.["content-length"], String(body.length));

    const get = { body: '{"user": "bob"}', headers: { "content-length": "15" } };
    assert.equal((await send(site.port, "/origin", get)).body, get.body);
  });

  test(`batches, GraphQL and conditions are read from the body, in scope ${scope}`, async (t) => {
    const policies = [
      hourly(5, { route: "/batch", cost: { items: "body:ids" } }),
      hourly(30, { route: "/graphql", cost: { graphql: {} } }),
      hourly(1, { name: "exports", route: "/job", when: { "body:kind": "export" }, action: "tag" }),
    ];
    const site = await startScopedSite(t, scope, { policies });
    const batch = (/** @type {number} */ size) =>
      post(JSON.stringify({ ids: Array(size).fill(1) }), {}, "/batch");
    assert.deepEqual(await statuses(site.port, [batch(3), batch(3), batch(2)]), [200, 429, 200]);

    const query = "{ users(first: 20) { name } }";
    const json = { "content-type": "application/json" };
    const byPost = await send(site.port, "/graphql", post(JSON.stringify({ query }), json, "/graphql"));
    const byGet = await send(site.port, `/graphql?query=${encodeURIComponent(query)}`);
    assert.deepEqual([byPost.status, byGet.status], [200, 429]);
    assert.ok(JSON.parse(byGet.body).errors);

    const tags = [];
    for (const kind of ["export", "import", "export"]) {
      const answer = await send(site.port, "/job", post(JSON.stringify({ kind }), {}, "/job"));
      tags.push(JSON.parse(answer.body)["x-levee-exceeded"]);
    }
    assert.deepEqual(tags, [undefined, undefined, "exports"]);
  });
}

test("a body that is too large, too slow or broken off never reaches the handler", async (t) => {
  const site = await startSite(t, { policies: [PER_USER], max_body: 1_000 }, { texts: { FROZEN: "yes" } });
  const open = (/** @type {string} */ start) =>
    begin(site.port, "/", { ...post(start, {}, "/"), isOpen: true });
  assert.equal((await send(site.port, "/", post(" ".repeat(1_001), {}, "/"))).status, 413);
  assert.equal((await site.seen()).chunks, 0);
  const [slow, broken] = [open('{"user'), open('{"user')];
  await until("both are being read", async () => (await site.seen()).chunks === 2);
  broken.cancel();
  assert.equal((await open(" ".repeat(1_001)).answer).status, 413);
  await site.advance(60_000);
  assert.equal((await slow.answer).status, 408);
  assert.deepEqual((await site.seen()).handled, []);
  await until("nothing is left under waitUntil", async () => (await site.seen()).background === 0);
});

test("slow clients cannot fill an isolate's memory, and an ordinary request still passes", async (t) => {
  const site = await startSite(t, { policies: [PER_USER], max_body: 8_000_000 });
  const start = { ...post(" ".repeat(7_500_000), {}, "/"), isOpen: true };
  const slow = Array.from({ length: 3 }, () => begin(site.port, "/", start));
  assert.equal((await Promise.any(slow.map(({ answer }) => answer))).status, 503);
  assert.deepEqual(await statuses(site.port, [post('{"user": "ann"}', {}, "/")]), [200]);
});

test("a body that a shadow policy gives up on arrives whole", async (t) => {
  const origin = await startEcho(t);
  const site = await startSite(t, { policies: [{ ...PER_USER, mode: "shadow" }] }, origin.changes);
  const slow = begin(site.port, "/origin", { ...post("first", { "content-length": "14" }), isOpen: true });
  await until("the request goes on", () => origin.calls.length === 1);
  slow.sent.end(" and last");
  assert.deepEqual([(await slow.answer).body, origin.calls[0]?.["content-length"]], ["first and last", "14"]);
});

test("a request that the limiter refuses by its headers does not have its body read", async (t) => {
  const site = await startCentralSite(t, {
    policies: [hourly(1, { scope: "central", strict: true }), PER_USER],
  });
  const requests = [post('{"user": "ann"}', {}, "/"), post('{"user": "bob"}', {}, "/")];
  assert.deepEqual(await statuses(site.port, requests), [200, 429]);
  assert.equal((await site.seen()).chunks, 1);
});

test("a request under no policy for its body or its end is passed on untouched, and so is its response", async (t) => {
  const policies = [
    { ...PER_USER, route: "/login" },
    hourly(9_000, { route: "/model", cost: { llm: "tokens" } }),
    { algorithm: "concurrency", limit: 1, route: "/download" },
    hourly(9),
  ];
  const site = await startSite(t, { policies }, { script: join(PACKAGE, "test/workers/untouched.mjs") });
  const body = '{"user": "ann"}';
  const seen = async (/** @type {string} */ path) =>
    JSON.parse((await send(site.port, path, post(body, {}, path))).body);
  /** @type {(isUntouched: boolean, isResponseUntouched: boolean) => object} */
  const expected = (isUntouched, isResponseUntouched) => ({
    request: { isUntouched, hasCf: true, body },
    isResponseUntouched,
  });
  assert.deepEqual(await seen("/other"), expected(true, true));
  assert.deepEqual(await seen("/login"), expected(false, true));
  assert.deepEqual(await seen("/download"), expected(true, false));
  assert.deepEqual(await seen("/model"), expected(false, false));
});
