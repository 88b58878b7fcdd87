// Live rules, which a Worker fetches at the expense of its requests.

import assert from "node:assert/strict";
import { test } from "node:test";
import { send, statuses, until } from "./rig/client.mjs";
import { hourly, startCentralSite } from "./rig/site.mjs";

const FILE = { policies: [hourly(100_000)] };
const FROZEN = { texts: { FROZEN: "yes" } };

test("a live block reaches a Worker, and ends when it is lifted", async (t) => {
  const site = await startCentralSite(t, FILE);
  const gets = async (/** @type {number} */ status) => (await send(site.port, "/")).status === status;
  assert.ok(await gets(200));
  await site.limiter.command("block 127.0.0.1");
  await until("the client is blocked", () => gets(403));
  await site.limiter.command("unblock 127.0.0.1");
  await until("the client is let in", () => gets(200));
});

test("a block that ends while the Worker is idle refuses no further request", async (t) => {
  const site = await startCentralSite(t, FILE, FROZEN);
  await site.limiter.command("block 127.0.0.1 --for 1h");
  await until("the client is blocked", async () => (await send(site.port, "/")).status === 403);
  await site.advance(3_600_000);
  assert.deepEqual(await statuses(site.port, [{}]), [200]);
});

test("a Worker asks for rules only after a request, and does not linger for them", async (t) => {
  const site = await startCentralSite(t, FILE, FROZEN);
  const count = (/** @type {string} */ path) =>
    site.sluice.answered.filter((call) => call === `${path} 200`).length;
  const isIdle = async () => (await site.seen()).background === 0;
  await statuses(site.port, Array(20).fill({}));
  // The last report falls due in this time, and so would the next question.
  await until("the first question is answered", () => count("/v1/rules") === 1);
  await site.advance(3_000);
  await until("nothing is left under waitUntil", isIdle);
  const questions = count("/v1/rules");
  assert.ok(questions <= 2, `${questions} questions for one burst`);

  await site.advance(60_000);
  await send(site.port, "/");
  await until("it asks again", () => count("/v1/rules") === questions + 1);
  await site.advance(60_000);
  await until("nothing is left under waitUntil", isIdle);
  assert.equal(count("/v1/rules"), questions + 1);
});
