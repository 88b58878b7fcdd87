// Tells whether Levee has passed the request and the response on as the very objects that they were.

import { withLevee } from "levee-workers";
import policy from "./levee.json";

/** @type {WeakSet<object>} */
const originals = new WeakSet();

const limited = withLevee(
  { policy },
  {
    async fetch(request) {
      const isUntouched = originals.has(request) && !request.bodyUsed && !request.body?.locked;
      const kept = { isUntouched, hasCf: Boolean(request.cf), body: await request.text() };
      const response = Response.json(kept);
      originals.add(response);
      return response;
    },
  },
);

/** @type {typeof limited} */
export default {
  async fetch(request, env, context) {
    originals.add(request);
    const response = await limited.fetch(request, env, context);
    const isUntouched = originals.has(response) && !response.body?.locked;
    return Response.json({ request: await response.json(), isResponseUntouched: isUntouched });
  },
};
