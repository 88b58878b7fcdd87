import { join } from "node:path";
import { PACKAGE } from "../../scripts/build.mjs";
import { send } from "./client.mjs";
import { startLimiter, startSluice, TOKEN } from "./servers.mjs";
import { startWorkerd } from "./workerd.mjs";

/** @typedef {import("./servers.mjs").Scope} Scope */
/** @typedef {Partial<import("./workerd.mjs").Setup>} Changes */

/**
 * A bucket that refills over an hour, so that no outcome depends on how fast a test runs.
 * @param {number} limit
 * @param {object} [fields]
 */
export const hourly = (limit, fields) => ({ limit, window: "1h", burst: 0, ...fields });

/**
 * Runs test/workers/site.mjs.
 * @param {Scope} scope
 * @param {string | object} policy
 * @param {Changes} [changes]
 */
export async function startSite(scope, policy, changes) {
  const worker = await startWorkerd({ script: join(PACKAGE, "test/workers/site.mjs"), policy, ...changes });
  scope.after(worker.stop);
  return {
    ...worker,
    /** @returns {Promise<typeof import("../workers/site.mjs").seen>} */
    seen: async () => JSON.parse((await send(worker.port, "/_seen")).body),
    /** @param {number} milliseconds */
    advance: (milliseconds) => send(worker.port, `/_advance?by=${milliseconds}`),
  };
}

/**
 * A site whose calls go through a sluice to a real limiter.
 * @param {Scope} scope
 * @param {object} fields Of the policy file.
 * @param {Changes} [changes]
 */
export async function startCentralSite(scope, fields, changes) {
  // On a loaded machine the default of 50 ms would now and then take the limiter for failed.
  const policy = { central: { timeout: "10s" }, ...fields };
  const limiter = await startLimiter(scope, policy);
  const sluice = await startSluice(scope, limiter.address);
  const site = await startSite(scope, policy, {
    ...changes,
    texts: { LEVEE_TOKEN: TOKEN, ...changes?.texts },
    services: { LEVEE_LIMITER: sluice.address, ...changes?.services },
  });
  return { ...site, policy, limiter, sluice };
}

export const SCOPES = ["proxy", "central"];

/**
 * A site whose policies all have one scope, with a limiter if that needs one.
 * @param {Scope} scope
 * @param {string} policyScope
 * @param {{ policies: object[], [field: string]: unknown }} fields Of the policy file.
 * @param {Changes} [changes]
 */
export function startScopedSite(scope, policyScope, fields, changes) {
  const policies = fields.policies.map((policy) => ({ ...policy, scope: policyScope }));
  return (policyScope === "central" ? startCentralSite : startSite)(scope, { ...fields, policies }, changes);
}
