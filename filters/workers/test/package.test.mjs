import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { built, PACKAGE } from "../scripts/build.mjs";
import { send, statuses } from "./rig/client.mjs";
import { startLimiter, startServer, TOKEN } from "./rig/servers.mjs";
import { hourly, startSite } from "./rig/site.mjs";
import { scratch, startWorkerd } from "./rig/workerd.mjs";

/** The files that the manual's page gives in full, by name. */
function manualFiles() {
  const page = readFileSync(join(PACKAGE, "../../docs/workers.md"), "utf8");
  const blocks = page.matchAll(/^```\w+ file=(\S+)\n(.*?)^```/gms);
  return Object.fromEntries(Array.from(blocks, ([, name, text]) => [name, text]));
}

test("the packed tarball installs into an empty folder, and runs the manual's example", async (t) => {
  const folder = scratch();
  const env = { ...process.env, LEVEE_WASM: built("LEVEE_WASM", "levee.wasm") };
  /** @type {(cwd: string, ...words: string[]) => string} */
  const npm = (cwd, ...words) =>
    execFileSync("npm", [...words, "--silent"], { cwd, env })
      .toString()
      .trim();
  const tarball = npm(PACKAGE, "pack", "--pack-destination", folder);
  npm(folder, "install", "--prefix", folder, "--offline", "--no-audit", `./${tarball}`);
  const installed = join(folder, "node_modules/levee-workers");
  const entry = JSON.parse(readFileSync(join(installed, "package.json"), "utf8")).exports["."];
  assert.match(readFileSync(join(installed, entry.types), "utf8"), /declare function withLevee/);

  const files = manualFiles();
  const [policy, wrangler] = [JSON.parse(files["levee.json"]), JSON.parse(files["wrangler.json"])];
  writeFileSync(join(folder, wrangler.main), files[wrangler.main]);
  const limiter = await startLimiter(t, policy);
  const worker = await startWorkerd({
    script: join(folder, wrangler.main),
    policy,
    host: join(installed, entry.default, ".."),
    date: wrangler.compatibility_date,
    texts: { LEVEE_LIMITER: `http://${limiter.address}`, LEVEE_TOKEN: TOKEN },
  });
  t.after(worker.stop);
  assert.equal((await send(worker.port, "/")).body, "Hello");
  const logins = Array(6).fill({ method: "POST", path: "/login" });
  assert.deepEqual(await statuses(worker.port, logins), [200, 200, 200, 200, 200, 429]);
  assert.doesNotMatch(worker.log(), /levee:/);
});

test("the manual's CORS example lets a browser read a refusal", async (t) => {
  const script = join(scratch(), "cors.js");
  writeFileSync(script, manualFiles()["cors.js"]);
  const site = await startSite(t, { policies: [hourly(1)] }, { script });
  for (const expected of [200, 429]) {
    const { status, headers } = await send(site.port, "/", {
      headers: { origin: "https://app.example.com" },
    });
    assert.deepEqual(
      [status, headers["access-control-allow-origin"], headers["access-control-expose-headers"]],
      [expected, "https://app.example.com", "retry-after"],
    );
  }
});

test("serve.mjs marks what the origin answered, and ends workerd on SIGTERM", async (t) => {
  const origin = await startServer(t, (call, answer) => answer.end(`${call.headers.host} ${call.url}`));
  const file = join(scratch(), "levee.json");
  writeFileSync(file, `// A comment.\n${JSON.stringify({ policies: [hourly(1, { name: "once" })] })}`);
  const serve = spawn(process.execPath, [join(PACKAGE, "test/serve.mjs"), file, "0", origin]);
  t.after(() => serve.kill());
  const exited = once(serve, "exit");
  const [line] = await Promise.race([once(serve.stdout, "data"), exited]);
  const port = Number(/listening on .*:(\d+)/.exec(line)?.[1]);
  const { body, headers } = await send(port, "/a?b", { headers: { host: "site" } });
  assert.deepEqual([body, headers["x-envoy-upstream-service-time"]], ["site /a?b", "0"]);
  const refused = (await send(port, "/")).headers;
  assert.deepEqual(
    [refused["x-levee-policy"], refused["x-envoy-upstream-service-time"]],
    ["once", undefined],
  );
  serve.kill("SIGTERM");
  await exited;
  await assert.rejects(send(port, "/"), /ECONNRE|hang up/);
});
