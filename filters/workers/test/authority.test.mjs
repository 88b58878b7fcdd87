import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "node:test";
import { PACKAGE } from "../scripts/build.mjs";
import { send, statuses } from "./rig/client.mjs";
import { hourly, startSite } from "./rig/site.mjs";

/** @type {(host: string, path?: string) => any} */
const at = (host, path = "/") => ({ path, headers: ["host", host] });

test("a Host that is malformed, or that URL reads otherwise, gets 400", async (t) => {
  // The usual site parses the URL before Levee does, and would throw on some of these.
  const script = join(PACKAGE, "test/workers/instance.mjs");
  const site = await startSite(t, { policies: [hourly(1)] }, { script });
  const moving = ["/a", "a/x", "a\\login?", "a?", "a#"];
  const disguised = ["x@api.example.com", "%61pi.example.com", "127.1", "[0::1]", "a:99999", "a:b"];
  for (const host of [...moving, ...disguised]) {
    const { status, body } = await send(site.port, "/login", at(host, "/login"));
    assert.deepEqual([host, status, body], [host, 400, '{"error": "bad_host"}']);
  }
  assert.deepEqual(await statuses(site.port, [{}]), [200]);
});

test("plain hosts pass, in any spelling that a policy covers", async (t) => {
  const site = await startSite(t, { policies: [hourly(1, { hosts: "api.example" })] });
  const hosts = [
    "[::1]:8080",
    "10.0.0.1",
    "my_site",
    "xn--bcher-kva.example",
    "API.example.:80",
    "api.example",
  ];
  const requests = hosts.map((host) => at(host));
  assert.deepEqual(await statuses(site.port, requests), [200, 200, 200, 200, 200, 429]);
});

test("the module still judges paths that URL would rewrite", async (t) => {
  const site = await startSite(t, { policies: [hourly(1, { route: "/login" })] });
  const requests = ["/login", "//login", "/x/../%6cogin", "/x\\..\\login"].map((path) => at("site", path));
  assert.deepEqual(await statuses(site.port, requests), [200, 429, 429, 429]);
});
