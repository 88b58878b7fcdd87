// Requests that are cancelled or killed, a clock that stands still, and traps.

import assert from "node:assert/strict";
import { test } from "node:test";
import { begin, send, statuses, until } from "./rig/client.mjs";
import { startServer } from "./rig/servers.mjs";
import { hourly, startCentralSite, startSite } from "./rig/site.mjs";

const FROZEN = { texts: { FROZEN: "yes" } };
const STRICT = { policies: [hourly(100, { scope: "central", strict: true, on_failure: "closed" })] };

/**
 * Starts a request whose call the sluice holds, and four that wait behind it.
 * @param {Awaited<ReturnType<typeof startCentralSite>>} site
 * @param {string} path
 */
async function crowd(site, path) {
  site.sluice.shut();
  const first = begin(site.port, path);
  await until("the first call is out", () => site.sluice.held() === 1);
  const others = Array.from({ length: 4 }, () => send(site.port, "/other"));
  await until("all have arrived", async () => (await site.seen()).arrived === 5);
  return { first, others: async () => (await Promise.all(others)).map((answer) => answer.status) };
}

test("when the request that carries a call is cancelled, the others are answered", async (t) => {
  const site = await startCentralSite(t, STRICT, FROZEN);
  const { first, others } = await crowd(site, "/first");
  first.cancel();
  await until("the Worker knows", async () => (await site.seen()).cancelled === 1);
  site.sluice.open();
  assert.deepEqual(await others(), [200, 200, 200, 200]);
  assert.deepEqual((await site.seen()).handled, Array(4).fill("/other"));
});

test("when it is killed with its call and the timer, the others take over", async (t) => {
  const site = await startCentralSite(t, STRICT, FROZEN);
  site.sluice.shut();
  const first = begin(site.port, "/first?doomed");
  await until("the first call is out", () => site.sluice.held() === 1);
  first.cancel();
  await until("the Worker knows", async () => (await site.seen()).cancelled === 1);
  // Had they come earlier, a tick could have put them in a call of the doomed request.
  const others = Array.from({ length: 4 }, () => send(site.port, "/other"));
  await until("all have arrived", async () => (await site.seen()).arrived === 5);
  site.sluice.open();
  await site.advance(1_000);
  assert.deepEqual(
    (await Promise.all(others)).map((answer) => answer.status),
    [200, 200, 200, 200],
  );
});

test("when each answer starts the next call, requests take turns to make them", async (t) => {
  const site = await startCentralSite(t, STRICT, FROZEN);
  const answers = [];
  site.sluice.shut();
  for (let count = 1; count <= 40; count++) {
    answers.push(send(site.port, "/"));
    await until("it waits", async () => (await site.seen()).arrived === count);
    // The newest request has joined the queue, so the call that this lets through is followed by its own.
    if (count > 1) site.sluice.passOne();
    await until("a call is out", () => site.sluice.held() > 0);
  }
  site.sluice.open();
  assert.deepEqual(new Set((await Promise.all(answers)).map((answer) => answer.status)), new Set([200]));
  assert.ok((await site.seen()).mostCalls <= 8);
});

test("the slot of a request that was killed is freed long before its ttl", async (t) => {
  let isAsked = false;
  const ORIGIN = await startServer(t, () => {
    isAsked = true;
  });
  const policies = [{ algorithm: "concurrency", limit: 1, ttl: "1h" }];
  const site = await startSite(t, { policies }, { ...FROZEN, services: { ORIGIN } });
  const holder = begin(site.port, "/origin?doomed");
  await until("the origin has the request", () => isAsked);
  holder.cancel();
  await until("the Worker knows", async () => (await site.seen()).cancelled === 1);
  assert.equal((await send(site.port, "/")).status, 429);
  await site.advance(11_000);
  await until("the slot is free", async () => (await send(site.port, "/")).status === 200);
});

test("with the clock frozen nothing refills, and a refusal lasts as long as it said", async (t) => {
  const site = await startSite(t, { policies: [{ limit: 1, window: "5s", burst: 0 }] }, FROZEN);
  assert.deepEqual(await statuses(site.port, [{}, {}]), [200, 429]);
  assert.equal((await send(site.port, "/")).headers["retry-after"], "5");
  await until("ticks end though no time passes", async () => (await site.seen()).background === 0);
  await site.advance(4_999);
  assert.deepEqual(await statuses(site.port, [{}]), [429]);
  await site.advance(1);
  assert.deepEqual(await statuses(site.port, [{}, {}]), [200, 429]);
});

test("a queue releases in order as the clock moves, and skips a client that left", async (t) => {
  const policies = [{ algorithm: "leaky_bucket", limit: 10, window: "1s", burst: 3 }];
  const site = await startSite(t, { policies }, FROZEN);
  await send(site.port, "/0");
  const waiting = [];
  for (const turn of [1, 2, 3]) {
    waiting.push(begin(site.port, `/${turn}`));
    await until("it waits", async () => (await site.seen()).arrived === turn + 1);
  }
  assert.equal((await send(site.port, "/4")).status, 429);
  waiting[1]?.cancel();
  await until("the Worker knows", async () => (await site.seen()).cancelled === 1);
  await site.advance(100);
  assert.equal((await waiting[0]?.answer)?.status, 200);
  assert.deepEqual((await site.seen()).handled, ["/0", "/1"]);
  await site.advance(200);
  assert.equal((await waiting[2]?.answer)?.status, 200);
  assert.deepEqual((await site.seen()).handled, ["/0", "/1", "/3"]);
});

test("after a trap a fresh instance goes on from the same counters", async (t) => {
  const site = await startSite(t, { policies: [hourly(2)] });
  const requests = ["/", "/?trap", "/", "/"].map((path) => ({ path }));
  assert.deepEqual(await statuses(site.port, requests), [200, 503, 200, 429]);
  await until("the trap is logged", () => /the module trapped.*RuntimeError/.test(site.log()));
});

test("a trap answers the requests that wait, and their late call does no harm", async (t) => {
  const site = await startCentralSite(t, STRICT);
  const { first, others } = await crowd(site, "/first");
  assert.equal((await send(site.port, "/?trap")).status, 503);
  assert.deepEqual([(await first.answer).status, ...(await others())], Array(5).fill(503));
  site.sluice.open();
  assert.deepEqual(await statuses(site.port, [{}, {}]), [200, 200]);
});
