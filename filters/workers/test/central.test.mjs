import assert from "node:assert/strict";
import { test } from "node:test";
import { send, statuses, until } from "./rig/client.mjs";
import { startServer, TOKEN } from "./rig/servers.mjs";
import { hourly, startCentralSite, startSite } from "./rig/site.mjs";

const PLANS = { policies: [hourly(1, { tier: "free" }), hourly(3, { tier: "pro" })] };
const FAILURES = ["open", "closed", "local"].map((mode) =>
  hourly(2, { route: `/${mode}`, scope: "central", on_failure: mode }),
);

const withKey = (/** @type {string} */ key) => ({ headers: { "x-api-key": key } });
/** @type {(count: number, path: string) => { path: string }[]} */
const times = (count, path) => Array(count).fill({ path });

test("two isolates share a plan, one by service binding and one by URL", async (t) => {
  const bound = await startCentralSite(t, { ...PLANS, usage_path: "/usage" });
  const texts = { LEVEE_LIMITER: `http://${bound.limiter.address}/`, LEVEE_TOKEN: `${TOKEN}\n` };
  const byUrl = await startSite(t, bound.policy, { texts });
  const [free, pro] = [withKey("k-free"), withKey("k-pro")];
  assert.deepEqual(await statuses(bound.port, [pro, pro, free]), [200, 200, 200]);
  assert.deepEqual(await statuses(byUrl.port, [pro, pro, free]), [200, 429, 429]);
  const usage = await send(bound.port, "/usage", pro);
  assert.equal(usage.status, 200);
  assert.match(usage.body, /"remaining": ?0/);
  assert.doesNotMatch(bound.log() + byUrl.log(), /levee:/);
});

test("under load the count is exact, a report goes out, and background work ends", async (t) => {
  const policies = [hourly(450, { scope: "central", strict: true, on_failure: "closed" })];
  const site = await startCentralSite(t, { policies });
  const clients = Array.from({ length: 20 }, () => statuses(site.port, times(25, "/")));
  const seen = (await Promise.all(clients)).flat();
  const count = (/** @type {number} */ status) => seen.filter((other) => other === status).length;
  assert.deepEqual([count(200), count(429)], [450, 50]);
  await until("a report is taken", () => site.sluice.answered.includes("/v1/report 200"));
  await until("nothing is left under waitUntil", async () => (await site.seen()).background === 0);
});

test("with the limiter down, each policy follows on_failure", async (t) => {
  const site = await startCentralSite(t, { policies: FAILURES });
  assert.equal((await send(site.port, "/closed")).status, 200);
  await site.limiter.stop();
  assert.deepEqual(await statuses(site.port, times(1, "/closed")), [503]);
  assert.deepEqual(await statuses(site.port, times(3, "/open")), [200, 200, 200]);
  assert.deepEqual(await statuses(site.port, times(3, "/local")), [200, 200, 429]);
});

test("a limiter that hangs is given up on, and used again when it answers", async (t) => {
  const policies = [hourly(1_000, { scope: "central", on_failure: "closed" })];
  const site = await startCentralSite(t, { policies, central: { timeout: "200ms" } });
  site.sluice.shut();
  assert.equal((await send(site.port, "/")).status, 503);
  site.sluice.open();
  await until("the limiter decides again", async () => (await send(site.port, "/")).status === 200);
});

test("a wrong token and a missing limiter are named in the log, and no secret is", async (t) => {
  const wrong = await startCentralSite(
    t,
    { policies: FAILURES },
    { texts: { LEVEE_TOKEN: "not-the-token" } },
  );
  const missing = await startSite(t, wrong.policy, { texts: { LEVEE_TOKEN: TOKEN } });
  for (const site of [wrong, missing]) {
    assert.equal((await send(site.port, "/closed", withKey("k-pro"))).status, 503);
  }
  await until("the token is blamed", () => wrong.log().includes("LEVEE_TOKEN"));
  await until("the binding is blamed", () => missing.log().includes("LEVEE_LIMITER"));
  assert.doesNotMatch(wrong.log() + missing.log(), new RegExp(`not-the-token|k-pro|${TOKEN}`));
});

test("a redirect from the limiter's address is not followed with the token", async (t) => {
  let strays = 0;
  const elsewhere = await startServer(t, (_, answer) => answer.end(String(++strays)));
  const location = `http://${elsewhere}/`;
  const redirector = await startServer(t, (_, answer) => answer.writeHead(307, { location }).end());
  const texts = { LEVEE_LIMITER: `http://${redirector}`, LEVEE_TOKEN: TOKEN };
  const site = await startSite(t, { policies: FAILURES, central: { timeout: "10s" } }, { texts });
  assert.deepEqual([(await send(site.port, "/closed")).status, strays], [503, 0]);
});
