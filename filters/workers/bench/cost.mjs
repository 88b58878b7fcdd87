// Measures the CPU that Levee adds to a request on workerd, and to a Worker's start.

import { Agent } from "node:http";
import { cpus } from "node:os";
import { join } from "node:path";
import { PACKAGE } from "../scripts/build.mjs";
import { send } from "../test/rig/client.mjs";
import { startLimiter, TOKEN } from "../test/rig/servers.mjs";
import { compiledHost, startWorkerd } from "../test/rig/workerd.mjs";
import { compare, cpuMicroseconds, EACH, median } from "./rounds.mjs";

// Each server that runs adds a listener for exit.
process.setMaxListeners(20);

const STARTS = 15;

const ROOMY = { limit: 1_000_000_000, window: "1m" };
const PER_ADDRESS = { policies: [ROOMY] };
/** @param {number} total */
const withRoutes = (total) => ({
  policies: [
    ROOMY,
    ...Array.from({ length: total - 1 }, (_, n) => ({ ...ROOMY, route: n ? `/r${n}/*` : "/" })),
  ],
});
/** @param {boolean} strict */
const plan = (strict) => ({
  central: { timeout: "10s" },
  policies: [{ ...ROOMY, tier: "pro", on_failure: "closed", strict }],
});

/** @type {{ name: string, policy?: object, isCentral?: boolean }[]} */
const VARIANTS = [
  { name: "Bare Worker" },
  { name: "Bare again (control)" },
  { name: "Per address", policy: PER_ADDRESS },
  { name: "50 policies", policy: withRoutes(50) },
  { name: "500 policies", policy: withRoutes(500) },
  { name: "Central, leased", policy: plan(false), isCentral: true },
  { name: "Central, strict", policy: plan(true), isCentral: true },
];

/** @type {(() => unknown)[]} */
const cleanUps = [];
const scope = { after: (/** @type {() => unknown} */ act) => cleanUps.push(act) };

/** @type {(policy?: object, limiter?: string) => ReturnType<typeof startWorkerd>} */
const start = (policy, limiter) =>
  startWorkerd({
    script: join(PACKAGE, "bench", policy ? "limited.mjs" : "bare.mjs"),
    policy: policy ?? {},
    host: policy ? compiledHost() : null,
    texts: { LEVEE_TOKEN: TOKEN },
    services: { LEVEE_LIMITER: limiter },
  });

/** @param {(typeof VARIANTS)[number]} variant */
async function prepare({ name, policy, isCentral }) {
  const limiter = policy && isCentral ? await startLimiter(scope, policy) : undefined;
  const worker = await start(policy, limiter?.address);
  const agent = new Agent({ keepAlive: true });
  scope.after(worker.stop);
  const client = async (/** @type {number} */ index) => {
    const options = { agent, localAddress: `127.0.0.${2 + index}`, headers: { "x-api-key": "k-pro" } };
    for (let sent = 0; sent < EACH; sent++) {
      const { status, headers } = await send(worker.port, "/", options);
      if (status !== 200 || "x-ratelimit-limit" in headers !== Boolean(isCentral)) {
        throw new Error(`${name} gave ${status}, or was not limited as meant\n${worker.log()}`);
      }
    }
  };
  return { name, pid: worker.pid, client };
}

/** @param {object} [policy] */
async function startOnce(policy) {
  const began = performance.now();
  const worker = await start(policy);
  const loading = cpuMicroseconds(worker.pid);
  await send(worker.port, "/");
  const [wall, total] = [performance.now() - began, cpuMicroseconds(worker.pid)];
  await worker.stop();
  return { loading: loading / 1_000, first: (total - loading) / 1_000, wall };
}

async function measureStarts() {
  const rounds = [];
  for (let round = 0; round < STARTS; round++) {
    rounds.push({ bare: await startOnce(), limited: await startOnce(PER_ADDRESS) });
  }
  console.log(`Start-up: medians of ${STARTS} starts`);
  for (const [part, name] of /** @type {const} */ ([
    ["loading", "CPU until it listens"],
    ["first", "CPU for the first request"],
    ["wall", "Time to the first answer"],
  ])) {
    const bare = median(rounds.map((round) => round.bare[part]));
    const added = median(rounds.map((round) => round.limited[part] - round.bare[part]));
    console.log(`  ${name.padEnd(27)}bare ${bare.toFixed(1)} ms, added ${added.toFixed(1)} ms`);
  }
}

console.log(`${cpus().length} cores of ${cpus()[0]?.model}`);
try {
  await measureStarts();
  await compare("request", await Promise.all(VARIANTS.map(prepare)), 32_000);
} finally {
  await Promise.all(cleanUps.map((act) => act()));
}
