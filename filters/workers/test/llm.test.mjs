// Budgets of tokens for calls to language models.

import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "node:test";
import {
  brotliCompressSync,
  constants,
  createBrotliCompress,
  createGzip,
  deflateSync,
  gzipSync,
} from "node:zlib";
import { PACKAGE } from "../scripts/build.mjs";
import { begin, send, until } from "./rig/client.mjs";
import { startServer, TOKEN } from "./rig/servers.mjs";
import { SCOPES, startCentralSite, startScopedSite, startSite } from "./rig/site.mjs";

/** @typedef {import("node:http").ServerResponse} Answer */

const LIMIT = 100_000_000;
const BUDGET = {
  name: "tokens",
  algorithm: "fixed_window",
  limit: LIMIT,
  window: "1d",
  cost: { llm: "tokens" },
  advertise: true,
};
const FILE = { policies: [BUDGET] };
const GATEWAY = join(PACKAGE, "test/workers/gateway.mjs");
const CHAT = "/origin/v1/chat/completions";
const TEXT = 'data: {"choices":[{"delta":{"content":"Hello there"}}]}\n\n';
const WHOLE = '{"choices":[],"usage":{"prompt_tokens":10,"completion_tokens":990}}';
const DONE = "data: [DONE]\n\n";

/** @type {(fields?: object, content?: string) => { method: string, body: string }} */
const chat = (fields, content = "Hi") => ({
  method: "POST",
  body: JSON.stringify({
    model: "gpt-4o",
    max_tokens: 5_000,
    ...fields,
    messages: [{ role: "user", content }],
  }),
});

/**
 * A model whose answers the test writes. It answers a GET by itself.
 * @param {import("./rig/servers.mjs").Scope} scope
 */
async function startModel(scope) {
  /** @type {{ headers: import("node:http").IncomingHttpHeaders, body: string, answer: Answer }[]} */
  const calls = [];
  const seen = { bytes: 0, paths: /** @type {(string | undefined)[]} */ ([]) };
  const ORIGIN = await startServer(scope, (call, answer) => {
    seen.paths.push(call.url);
    if (call.method === "GET") return void answer.end("{}");
    /** @type {Buffer[]} */
    const chunks = [];
    call.on("data", (chunk) => {
      chunks.push(chunk);
      seen.bytes += chunk.length;
    });
    call.on("end", () =>
      calls.push({ headers: call.headers, body: Buffer.concat(chunks).toString(), answer }),
    );
  });
  async function next() {
    await until("the model has a call", () => calls.length > 0);
    return /** @type {(typeof calls)[number]} */ (calls.shift());
  }
  return { next, seen, changes: { services: { ORIGIN } } };
}

const startEvents = (/** @type {Answer} */ answer) => answer.setHeader("content-type", "text/event-stream");

/** What the budget has lost, by a call that uses none of it. */
async function used(/** @type {{ port: number }} */ site) {
  const { headers } = await send(site.port, "/origin/v1/models");
  return LIMIT - Number(headers["x-ratelimit-remaining"]);
}

/** @type {(site: { port: number }, tokens: number) => Promise<void>} */
const untilUsed = (site, tokens) =>
  until(`${tokens} tokens are used`, async () => (await used(site)) === tokens);

for (const scope of SCOPES) {
  test(`a stream arrives chunk by chunk, and is charged the usage that Levee asked for, in scope ${scope}`, async (t) => {
    const model = await startModel(t);
    const site = await startScopedSite(t, scope, FILE, model.changes);
    const call = begin(site.port, CHAT, chat({ stream: true }));
    const { headers, body, answer } = await model.next();
    assert.deepEqual(JSON.parse(body).stream_options, { include_usage: true });
    assert.equal(headers["content-length"], String(body.length));
    startEvents(answer);
    for (const count of [1, 2]) {
      answer.write(TEXT);
      await until("the client has the chunk", () => call.received() === TEXT.repeat(count));
    }
    assert.ok((await used(site)) > 5_000);
    answer.end(`data: ${WHOLE}\n\n${DONE}`);
    assert.equal((await call.answer).body, TEXT + TEXT + DONE);
    await untilUsed(site, 1_000);
  });

  test(`a stream that is left or breaks off is charged for what it showed, in scope ${scope}`, async (t) => {
    for (const ending of ["cancel", "destroy"]) {
      const model = await startModel(t);
      const site = await startScopedSite(t, scope, FILE, model.changes);
      const call = begin(site.port, CHAT, chat({ stream: true }));
      const { answer } = await model.next();
      startEvents(answer).write(TEXT);
      await until("the client has the chunk", () => call.received() === TEXT);
      if (ending === "cancel") call.cancel();
      else answer.destroy();
      await assert.rejects(call.answer);
      await until("the model is let go", () => answer.closed);
      await until("the reservation goes back", async () => (await used(site)) < 100);
      assert.ok((await used(site)) > 0);
    }
  });

  test(`a large request passes without being held whole, in scope ${scope}`, async (t) => {
    const model = await startModel(t);
    const site = await startScopedSite(t, scope, FILE, model.changes);
    for (const path of [CHAT, "/origin/v1/messages"]) {
      const { body } = chat({ stream: true }, "word ".repeat(1_000_000));
      const [before, headers] = [model.seen.bytes, { "content-length": String(body.length) }];
      const call = begin(site.port, path, {
        method: "POST",
        headers,
        body: body.slice(0, -10),
        isOpen: true,
      });
      await until("the model has most of it", () => model.seen.bytes - before > 4_900_000);
      call.sent.end(body.slice(-10));
      const received = await model.next();
      const added = path === CHAT ? { stream_options: { include_usage: true } } : {};
      assert.deepEqual(JSON.parse(received.body), { ...JSON.parse(body), ...added });
      assert.equal(received.headers["content-length"], path === CHAT ? undefined : String(body.length));
      received.answer.end(WHOLE);
      assert.equal((await call.answer).body, WHOLE);
    }
    await untilUsed(site, 2_000);
  });

  test(`a call over the budget gets an error in its API's form, in scope ${scope}`, async (t) => {
    const model = await startModel(t);
    const site = await startScopedSite(t, scope, { policies: [{ ...BUDGET, limit: 5_500 }] }, model.changes);
    const call = begin(site.port, CHAT, chat());
    (await model.next()).answer.end(WHOLE);
    await call.answer;
    const refused = await send(site.port, CHAT, chat());
    assert.deepEqual([refused.status, JSON.parse(refused.body).error.code], [429, "insufficient_quota"]);
    assert.equal(model.seen.paths.length, 1);
  });
}

test("the settlement reaches the limiter with no further request, after the end or the client's leaving", async (t) => {
  const model = await startModel(t);
  const file = { policies: [{ ...BUDGET, scope: "central" }] };
  const site = await startCentralSite(t, file, model.changes);
  const texts = { LEVEE_LIMITER: `http://${site.limiter.address}`, LEVEE_TOKEN: TOKEN };
  const other = await startSite(t, site.policy, { ...model.changes, texts });
  for (const [leaves, total] of [
    [false, 1_000],
    [true, 2_000],
  ]) {
    const call = begin(site.port, CHAT, chat({ stream: true }));
    const { answer } = await model.next();
    startEvents(answer).write(`${TEXT}data: ${WHOLE}\n\n${DONE}`);
    await until("the client has the chunks", () => call.received() === TEXT + DONE);
    if (leaves) call.cancel();
    else answer.end();
    await untilUsed(other, Number(total));
  }
  await until("nothing is left under waitUntil", async () => (await site.seen()).background === 0);
});

test("a compressed stream is read, and still arrives chunk by chunk", async (t) => {
  const model = await startModel(t);
  const site = await startSite(t, FILE, { ...model.changes, script: GATEWAY });
  const packers = {
    gzip: () => createGzip({ flush: constants.Z_SYNC_FLUSH }),
    br: () => createBrotliCompress({ flush: constants.BROTLI_OPERATION_FLUSH }),
  };
  let total = 0;
  for (const way of ["gzip fetched", "gzip copied", "gzip manual", "br fetched", "br copied"]) {
    const [encoding, how] = /** @type {["gzip" | "br", string]} */ (way.split(" "));
    const headers = { "accept-encoding": "gzip, br" };
    const call = begin(site.port, `${CHAT}?how=${how}`, { ...chat({ stream: true }), headers });
    const packer = packers[encoding]();
    packer.pipe(startEvents((await model.next()).answer).setHeader("content-encoding", encoding));
    packer.write(TEXT);
    await until(`the client has the chunk (${way})`, () => call.received() === TEXT);
    packer.end(`data: ${WHOLE}\n\n${DONE}`);
    const answer = await call.answer;
    assert.deepEqual([answer.body, answer.headers["content-encoding"]], [TEXT + DONE, undefined]);
    total += 1_000;
    assert.equal(await used(site), total, way);
  }
});

test("bytes that are still compressed reach the client as they are", async (t) => {
  const model = await startModel(t);
  const site = await startSite(t, FILE, { ...model.changes, script: GATEWAY });
  /** @type {(encoding: string, how: string, bytes: Buffer) => Promise<number>} */
  const cost = async (encoding, how, bytes) => {
    const before = await used(site);
    const call = begin(site.port, `${CHAT}?how=${how}`, {
      ...chat(),
      headers: { "accept-encoding": encoding },
    });
    (await model.next()).answer.setHeader("content-encoding", encoding).end(bytes);
    const answer = await call.answer;
    assert.deepEqual([answer.bytes, answer.headers["content-encoding"]], [bytes, encoding]);
    return (await used(site)) - before;
  };
  assert.equal(await cost("gzip", "manual", gzipSync(WHOLE)), 1_000);
  assert.equal(await cost("deflate", "fetched", deflateSync(WHOLE)), 1_000);
  // The module cannot read Brotli, so the reservation stands.
  assert.ok((await cost("br", "manual", brotliCompressSync(WHOLE))) > 5_000);
});

test("the handler of a request that was read still learns that its client has left", async (t) => {
  const model = await startModel(t);
  const site = await startSite(t, FILE, { ...model.changes, script: GATEWAY });
  const call = begin(site.port, `${CHAT}?how=signal`, chat());
  await until("the call is admitted", async () => (await used(site)) > 0);
  call.cancel();
  await until("the handler knows", () => model.seen.paths.includes("/left"));
});

test("after a trap, a stream that the module was editing is broken off and not passed on with a gap", async (t) => {
  const model = await startModel(t);
  const site = await startSite(t, FILE, model.changes);
  const call = begin(site.port, CHAT, chat({ stream: true }));
  const { answer } = await model.next();
  startEvents(answer).write(`${TEXT}data: {"choi`);
  await until("the client has the chunk", () => call.received() === TEXT);
  assert.equal((await send(site.port, "/?trap")).status, 503);
  answer.end(`ces":[]}\n\n${DONE}`);
  await assert.rejects(call.answer);
});
