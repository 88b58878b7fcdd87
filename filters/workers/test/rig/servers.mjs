// What a Worker under test calls: the real limiter, and servers that a test steers.

import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { createServer, request } from "node:http";
import { join } from "node:path";
import { promisify } from "node:util";
import { built } from "../../scripts/build.mjs";
import { until } from "./client.mjs";
import { scratch } from "./workerd.mjs";

/** @typedef {{ after(act: () => unknown): void }} Scope Something that cleans up, such as a test. */

export const TOKEN = "a-token-for-these-tests-alone-0123456789";

const ADMIN_TOKEN = "an-admin-token-for-these-tests-0123456789";

const KEYS = [
  { key: "k-free", account: "ann", tier: "free" },
  { key: "k-pro", account: "bob", tier: "pro" },
];

/**
 * Runs `levee serve`, and gives its HOST:PORT.
 * @param {Scope} scope
 * @param {object} policy
 */
export async function startLimiter(scope, policy) {
  const cwd = scratch();
  writeFileSync(join(cwd, "levee.json"), JSON.stringify(policy));
  writeFileSync(join(cwd, "keys.json"), JSON.stringify({ keys: KEYS }));
  const options = "serve --config levee.json --keys keys.json --store memory --listen 127.0.0.1:0";
  const env = { ...process.env, LEVEE_TOKEN: TOKEN, LEVEE_ADMIN_TOKEN: ADMIN_TOKEN };
  const child = spawn(built("LEVEE", "levee"), [...options.split(" "), "--admin", "127.0.0.1:0"], {
    cwd,
    env,
  });
  const exited = once(child, "close");
  const stop = () => child.kill("SIGKILL") && exited;
  scope.after(stop);
  process.on("exit", stop);
  child.on("close", () => process.off("exit", stop));
  let log = "";
  for (const output of [child.stdout, child.stderr]) output.on("data", (text) => (log += text));
  const address = () => /listening on http:\/\/([\d.]+:\d+)/.exec(log)?.[1] ?? "";
  await until("the limiter listens", () => address() || child.exitCode !== null);
  if (!address()) throw new Error(`the limiter did not start\n${log}`);
  const admin = () => /the dashboard is at http:\/\/([\d.]+:\d+)/.exec(log)?.[1] ?? "";
  /** Runs a command of `levee` against this limiter. */
  const command = async (/** @type {string} */ words) => {
    await until("the admin port listens", admin);
    await promisify(execFile)(built("LEVEE", "levee"), [...words.split(" "), "--admin", admin()], { env });
  };
  return { address: address(), command, pid: Number(child.pid), stop };
}

/**
 * Gives the server's HOST:PORT.
 * @param {Scope} scope
 * @param {import("node:http").RequestListener} listener
 */
export async function startServer(scope, listener) {
  const server = createServer(listener).listen(0, "127.0.0.1");
  await once(server, "listening");
  scope.after(() => server.close().closeAllConnections());
  return `127.0.0.1:${/** @type {import("node:net").AddressInfo} */ (server.address()).port}`;
}

/**
 * Stands before the limiter, notes the path of each call, and holds calls while it is shut. Reports and
 * questions about live rules always pass, since no request waits for them.
 * @param {Scope} scope
 * @param {string} limiter
 */
export async function startSluice(scope, limiter) {
  /** @type {(() => void)[] | undefined} */
  let held;
  /** @type {string[]} */
  const answered = [];
  const address = await startServer(scope, (call, answer) => {
    const pass = () => {
      const { method, headers, url = "" } = call;
      const onward = request(`http://${limiter}${url}`, { method, headers }, (response) => {
        answered.push(`${url} ${response.statusCode}`);
        response.pipe(answer.writeHead(response.statusCode ?? 502, response.headers));
      });
      call.pipe(onward.on("error", () => answer.destroy()));
    };
    if (held && call.url === "/v1/decide") held.push(pass);
    else pass();
  });
  return {
    address,
    answered,
    held: () => held?.length ?? 0,
    passOne: () => held?.shift()?.(),
    shut() {
      held = [];
    },
    open() {
      for (const pass of held ?? []) pass();
      held = undefined;
    },
  };
}
