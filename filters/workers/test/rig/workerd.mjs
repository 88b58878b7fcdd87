// Runs a Worker on bare workerd, on loopback.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readdirSync, rmSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { tmpdir } from "node:os";
import { join, relative } from "node:path";
import { createInterface } from "node:readline";
import { build } from "../../scripts/build.mjs";

/** The binary itself, so that the process id is workerd's. */
const WORKERD = createRequire(import.meta.url)("workerd").default;

// Only leaving through exit ends the servers and removes the folders.
for (const signal of ["SIGTERM", "SIGINT", "SIGHUP"]) process.on(signal, () => process.exit(1));

/** @type {string[]} */
const folders = [];
process.on("exit", () => {
  for (const folder of folders) rmSync(folder, { recursive: true, force: true });
});

/** An empty folder outside the checkout, which lasts as long as this process. */
export function scratch() {
  const folder = mkdtempSync(join(tmpdir(), "levee-workers-"));
  folders.push(folder);
  return folder;
}

/** @type {string | undefined} */
let compiled;

export function compiledHost() {
  if (!compiled) {
    compiled = scratch();
    build(compiled, ["--noCheck"]);
  }
  return compiled;
}

/**
 * @typedef {object} Setup
 * @property {string} script The path of the Worker, which may import "levee-workers" and "./levee.json".
 * @property {string | object} policy
 * @property {Record<string, string | undefined>} [texts] Bindings to text.
 * @property {Record<string, string | undefined>} [services] Bindings to servers, by HOST:PORT.
 * @property {string[]} [flags]
 * @property {string} [date]
 * @property {string} [address]
 * @property {string} [http] The socket's options.
 * @property {string | null} [host] The folder of the compiled host, or null to leave it out.
 * @property {"json" | "text"} [policyAs]
 * @property {(text: string) => void} [onLog]
 */

/**
 * @param {Setup} setup
 * @param {string} folder
 */
function configuration(setup, folder) {
  const { host = compiledHost(), flags = [], policyAs = "json" } = setup;
  const quoted = JSON.stringify;
  /** @type {(name: string, kind: string, path: string) => string} */
  const module = (name, kind, path) =>
    `(name = ${quoted(name)}, ${kind} = embed ${quoted(relative(folder, path))})`;
  const modules = [
    module("worker.js", "esModule", setup.script),
    module("levee.json", policyAs, join(folder, "levee.json")),
  ];
  for (const file of host ? readdirSync(host).filter((file) => /\.(js|wasm)$/.test(file)) : []) {
    const kind = file.endsWith(".js") ? "esModule" : "wasm";
    modules.push(module(file === "index.js" ? "levee-workers" : file, kind, join(host ?? "", file)));
  }
  const given = (/** @type {Setup["texts"]} */ map = {}) => Object.entries(map).filter(([, value]) => value);
  const bindings = [
    ...given(setup.texts).map(([name]) => `(name = "${name}", fromEnvironment = "${name}")`),
    ...given(setup.services).map(([name]) => `(name = "${name}", service = "${name}")`),
  ];
  const services = given(setup.services).map(
    ([name, address]) => `(name = "${name}", external = (address = ${quoted(address)}, http = ()))`,
  );
  return `using Workerd = import "/workerd/workerd.capnp";
const config :Workerd.Config = (
  services = [
    (name = "main", worker = (
      modules = [${modules.join(", ")}],
      bindings = [${bindings.join(", ")}],
      compatibilityDate = "${setup.date ?? "2026-12-01"}",
      compatibilityFlags = ${quoted(flags)},
    )),
    (name = "internet", network = (allow = ["127.0.0.0/8"])),
    ${services.join(", ")}
  ],
  sockets = [
    (name = "http", address = "${setup.address ?? "127.0.0.1:0"}", http = (${setup.http ?? ""}), service = "main"),
  ],
);
`;
}

/**
 * Rejects with workerd's log if it does not start.
 * @param {Setup} setup
 */
export async function startWorkerd(setup) {
  const folder = scratch();
  const { policy } = setup;
  writeFileSync(join(folder, "levee.json"), typeof policy === "string" ? policy : JSON.stringify(policy));
  writeFileSync(join(folder, "config.capnp"), configuration(setup, folder));
  const child = spawn(WORKERD, ["serve", "--verbose", "--control-fd=3", join(folder, "config.capnp")], {
    env: { ...process.env, ...setup.texts },
    stdio: ["ignore", "pipe", "pipe", "pipe"],
  });
  // On SIGTERM workerd would wait for open connections.
  const kill = () => void child.kill("SIGKILL");
  process.on("exit", kill);
  let log = "";
  const onLog = setup.onLog ?? ((text) => (log += text));
  for (const output of [child.stdout, child.stderr]) output?.setEncoding("utf8").on("data", onLog);
  const exited = once(child, "close").then(() => void process.off("exit", kill));
  const control = createInterface(/** @type {import("node:stream").Readable} */ (child.stdio[3]));
  const ready = await Promise.race([once(control, "line"), exited]);
  if (!ready) throw new Error(`workerd did not start\n${log}`);
  return {
    port: Number(JSON.parse(ready[0]).port),
    pid: Number(child.pid),
    exited,
    log: () => log,
    async stop() {
      kill();
      await exited;
    },
  };
}
