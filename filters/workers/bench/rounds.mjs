// Compares the CPU that several Workers spend on the same work.
//
// A shared machine drifts by more than their difference from one second to the next. So the variants take
// short slices in shuffled order, and each is compared with the first one's slice of the same round.

import { readdirSync, readFileSync } from "node:fs";

export const CONNECTIONS = 16;
/** How many requests or messages each connection sends in a slice. */
export const EACH = 20;

/**
 * `client` sends one slice's worth on the connection that has this index.
 * @typedef {{ name: string, pid: number, client: (index: number) => Promise<void> }} Variant
 */

/** @param {number} pid */
export function cpuMicroseconds(pid) {
  const stats = readdirSync(`/proc/${pid}/task`).map((task) => `/proc/${pid}/task/${task}/schedstat`);
  return stats.reduce((sum, file) => sum + Number.parseInt(readFileSync(file, "utf8"), 10) / 1_000, 0);
}

/** @param {number[]} values */
export const median = (values) => values.toSorted((a, b) => a - b)[values.length >> 1] ?? Number.NaN;

/** @param {Variant} variant */
async function slice({ pid, client }) {
  const before = cpuMicroseconds(pid);
  await Promise.all(Array.from({ length: CONNECTIONS }, (_, index) => client(index)));
  return (cpuMicroseconds(pid) - before) / (CONNECTIONS * EACH);
}

/** @type {(variants: Variant[], milliseconds: number) => Promise<{ name: string, costs: number[] }[]>} */
async function measure(variants, milliseconds) {
  const results = variants.map((variant) => ({ ...variant, costs: /** @type {number[]} */ ([]) }));
  for (const end = Date.now() + milliseconds; Date.now() < end; ) {
    const order = results.map((result) => ({ result, rank: Math.random() }));
    for (const { result } of order.sort((a, b) => a.rank - b.rank)) result.costs.push(await slice(result));
  }
  return results;
}

/**
 * Prints each variant's cost, after a warm-up that is a quarter as long as the measurement.
 * @type {(what: string, variants: Variant[], milliseconds: number) => Promise<void>}
 */
export async function compare(what, variants, milliseconds) {
  await measure(variants, milliseconds / 4);
  const results = await measure(variants, milliseconds);
  const bare = results[0]?.costs ?? [];
  console.log(`CPU in workerd per ${what}: ${CONNECTIONS} connections, medians of ${bare.length} rounds`);
  for (const { name, costs } of results) {
    const added = median(costs.map((cost, round) => cost - (bare[round] ?? 0)));
    console.log(
      `  ${name.padEnd(22)}${median(costs).toFixed(0).padStart(5)} µs, added ${added.toFixed(0)} µs`,
    );
  }
}
