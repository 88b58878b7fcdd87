import assert from "node:assert/strict";
import { test } from "node:test";
import { statuses } from "./rig/client.mjs";
import { hourly, startSite } from "./rig/site.mjs";

const QUEUE = { policies: [{ algorithm: "leaky_bucket", limit: 1, window: "1s", burst: 1 }] };
const SLOTS = { policies: { algorithm: " Concurrency", limit: 1 } };
const TOKENS = { policies: [hourly(9_000, { cost: { llm: "tokens" } })] };
const DEAF = { flags: ["disable_request_signal"] };
const RLS = { central: { protocol: "rls" }, policies: [{ limit: 1, window: "1m", scope: "central" }] };

/** @type {[string, object, RegExp, import("./rig/site.mjs").Changes?][]} */
const REJECTED = [
  ["a misspelt field", { policies: [{ limt: 5, window: "1m" }] }, /rejected.*unknown field "limt"/],
  ["a connection limit", { connections: { concurrent: 5 } }, /rejected.*connections/],
  ["a claim", { policies: [hourly(1, { key: "claim:sub" })] }, /rejected.*(claim|JWT)/],
  ["a certificate", { policies: [hourly(1, { key: "client_cert" })] }, /rejected.*cert/],
  ["a gRPC status", { policies: [hourly(1, { count: { grpc_status: 16 } })] }, /rejected.*grpc_status/],
  ["the RLS protocol", RLS, /rejected.*central.*gRPC/],
  ["a queue that cannot see clients leave", QUEUE, /algorithm.*enable_request_signal/, DEAF],
  ["slots that cannot see clients leave", SLOTS, /algorithm.*enable_request_signal/, DEAF],
  ["a budget that cannot see clients leave", TOKENS, /cost.*enable_request_signal/, DEAF],
  ["an old compatibility date", { policies: [hourly(1)] }, /2024-10-14 or later/, { date: "2024-10-13" }],
];

for (const [what, policy, reason, changes] of REJECTED) {
  test(`${what} stops the Worker from starting`, (t) =>
    assert.rejects(startSite(t, policy, changes), reason));
}

test("the file may be text with a byte-order mark, and plain limits need no flag", async (t) => {
  const text = `\ufeff${JSON.stringify({ policies: [hourly(1)] })}`;
  const site = await startSite(t, text, { policyAs: "text", date: "2024-10-14" });
  assert.deepEqual(await statuses(site.port, [{}, {}]), [200, 429]);
});

test("the file may have comments and conditions", async (t) => {
  const text = `// "algorithm": "leaky_bucket"
    { "policies": [ /* bots */ { "action": "deny", "when": { "header:user-agent": "*/*bot,]", }, }, ], }`;
  const site = await startSite(t, text, { policyAs: "text", date: "2024-10-14" });
  const requests = [{ headers: { "user-agent": "a/Robot,]" } }, {}];
  assert.deepEqual(await statuses(site.port, requests), [403, 200]);
});
