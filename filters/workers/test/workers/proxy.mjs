// A pass-through proxy behind Levee, whose answers show what Envoy's headers and access log would.

import { withLevee } from "levee-workers";
import policy from "./levee.json";

/** @type {WeakMap<object, import("levee-workers").Excess>} */
const excesses = new WeakMap();

/**
 * @param {Response} response
 * @param {[string, string][]} headers
 */
function withHeaders(response, headers) {
  const copy = new Response(response.body, response);
  for (const [name, value] of headers) copy.headers.set(name, value);
  return copy;
}

const limited = withLevee(
  { policy, onExcess: (excess, request) => excesses.set(request, excess) },
  {
    fetch: async (request, /** @type {{ ORIGIN: Fetcher }} */ env) =>
      withHeaders(await env.ORIGIN.fetch(request), [["x-envoy-upstream-service-time", "0"]]),
  },
);

/** @type {typeof limited} */
export default {
  async fetch(request, env, context) {
    const response = await limited.fetch(request, env, context);
    const fields = Object.entries(excesses.get(request) ?? {});
    return withHeaders(
      response,
      fields.map(([field, value]) => [`x-levee-${field}`, value]),
    );
  },
};
