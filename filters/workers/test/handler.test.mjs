// What a Worker's own code may hand to Levee.

import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "node:test";
import { gunzipSync } from "node:zlib";
import { PACKAGE } from "../scripts/build.mjs";
import { begin, send, statuses, until } from "./rig/client.mjs";
import { startServer } from "./rig/servers.mjs";
import { hourly, startSite } from "./rig/site.mjs";

const worker = (/** @type {string} */ name) => ({ script: join(PACKAGE, `test/workers/${name}.mjs`) });

for (const route of ["/*", "/elsewhere"]) {
  test(`with slots on ${route}, an edited body arrives whole under the origin's headers`, async (t) => {
    const ORIGIN = await startServer(t, (_call, answer) => answer.end("<p>hello</p>"));
    const policies = [{ algorithm: "concurrency", limit: 9, route }];
    const site = await startSite(t, { policies }, { ...worker("bodies"), services: { ORIGIN } });
    assert.equal((await send(site.port, "/longer")).body, "<p>hello</p> and more");
    assert.equal((await send(site.port, "/shorter")).body, "<p>");
    assert.equal((await send(site.port, "/rewritten")).body, "<p>hello again</p>");
    const packed = await send(site.port, "/packed", { headers: { "accept-encoding": "gzip" } });
    assert.equal(gunzipSync(packed.bytes).toString(), "<p>hello</p>");
    for (const path of ["/piped", "/cloned"])
      assert.equal((await send(site.port, path)).body, "<p>hello</p>");
    await assert.rejects(send(site.port, "/locked"));
    await until("the runtime names the fault", () => site.log().includes("locked to a reader"));
  });
}

test("a body that the handler made holds its slot until it ends, fails or is cancelled", async (t) => {
  /** @type {import("node:http").ServerResponse | undefined} */
  let download;
  const ORIGIN = await startServer(t, (call, answer) => {
    if (call.method === "HEAD") return void answer.end();
    download = answer;
    answer.write("first");
  });
  const policies = [{ algorithm: "concurrency", limit: 1, ttl: "1h" }];
  const site = await startSite(t, { policies }, { ...worker("bodies"), services: { ORIGIN } });
  const isFree = async () => (await send(site.port, "/", { method: "HEAD" })).status === 200;
  for (const ending of ["end", "destroy", "cancel"]) {
    const { head, answer, cancel } = begin(site.port, "/copied");
    await head;
    assert.equal(await isFree(), false);
    if (ending === "end") download?.end();
    else if (ending === "destroy") download?.destroy();
    else cancel();
    if (ending === "end") assert.equal((await answer).body, "first");
    else await assert.rejects(answer);
    await until(`${ending} frees the slot`, isFree);
  }
});

test("an onExcess that throws or rejects is logged, and changes no answer", async (t) => {
  const policies = [hourly(1, { name: "trial", mode: "shadow" }), hourly(3)];
  const site = await startSite(t, { policies }, worker("instance"));
  assert.deepEqual(await statuses(site.port, [{}, {}, { path: "/later" }, {}]), [200, 200, 200, 429]);
  for (const how of ["thrown", "rejected"]) {
    await until(`what was ${how} is logged`, () => site.log().includes(`onExcess failed: Error: ${how}`));
  }
});

test("an instance of a class keeps its inherited methods and private fields", async (t) => {
  const site = await startSite(t, { policies: [hourly(9)] }, worker("instance"));
  assert.equal((await send(site.port, "/cron")).body, "1 runs");
});

test("a WorkerEntrypoint class stops the Worker from starting", (t) =>
  assert.rejects(
    startSite(t, { policies: [hourly(1)] }, worker("entrypoint")),
    /object with a fetch method/,
  ));
