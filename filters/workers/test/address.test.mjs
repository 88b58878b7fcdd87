import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "node:test";
import { statuses } from "./rig/client.mjs";
import { hourly, startSite } from "./rig/site.mjs";
import { scratch } from "./rig/workerd.mjs";

const ONCE = { policies: [hourly(1)] };

/** @param {string} address */
const claiming = (address) => ({
  "cf-connecting-ip": address,
  "x-forwarded-for": address,
  "x-real-ip": address,
  "cf-ray": "230b030023ae2822-SJC",
});

test("on bare workerd the peer is counted, whatever its headers claim", async (t) => {
  const site = await startSite(t, { ...ONCE, exempt: ["10.0.0.0/8"] });
  const requests = [
    ...["192.0.2.1", "192.0.2.2", "10.0.0.1"].map((forged) => ({
      localAddress: "127.0.0.2",
      headers: claiming(forged),
    })),
    { localAddress: "127.0.0.3", headers: claiming("192.0.2.1") },
  ];
  assert.deepEqual(await statuses(site.port, requests), [200, 429, 429, 200]);
});

test("on a Unix socket, which has no peer address, forged ones share a counter", async (t) => {
  const socketPath = join(scratch(), "site.sock");
  await startSite(t, ONCE, { address: `unix:${socketPath}` });
  const requests = ["192.0.2.1", "192.0.2.2"].map((forged) => ({ socketPath, headers: claiming(forged) }));
  assert.deepEqual(await statuses(0, requests), [200, 429]);
});

test("with Cloudflare's metadata the client is CF-Connecting-IP, and IPv6 counts by /64", async (t) => {
  const site = await startSite(t, ONCE, { http: 'cfBlobHeader = "x-cf"' });
  /** @type {(address: string, ipv6?: string) => object} */
  const from = (address, ipv6 = "2001:db8:9::1") => ({
    headers: { "x-cf": '{"colo": "SJC"}', "cf-connecting-ip": address, "cf-connecting-ipv6": ipv6 },
  });
  const plain = [from("192.0.2.1"), from("192.0.2.1", "2001:db8:8::1"), from("192.0.2.2")];
  assert.deepEqual(await statuses(site.port, plain), [200, 429, 200]);
  const sameNetwork = [from("2001:db8::1"), from("2001:db8::2"), from("250.1.2.3", "2001:db8::3")];
  assert.deepEqual(await statuses(site.port, sameNetwork), [200, 429, 429]);
});

test("a trusted proxy names the client, and entries before its own are ignored", async (t) => {
  const site = await startSite(t, { ...ONCE, client_ip: { trusted_proxies: ["127.0.0.2"] } });
  const requests = ["192.0.2.1", "192.0.2.2", "192.0.2.9, 192.0.2.2"].map((list) => ({
    localAddress: "127.0.0.2",
    headers: { "x-forwarded-for": list },
  }));
  assert.deepEqual(await statuses(site.port, requests), [200, 200, 429]);
});
