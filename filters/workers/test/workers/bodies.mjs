// The ways in which a handler passes on or edits an origin's answer.

import { withLevee } from "levee-workers";
import policy from "./levee.json";

/** @type {Record<string, (origin: Response) => Response | Promise<Response>>} */
const ANSWERS = {
  "/longer": async (origin) => new Response(`${await origin.text()} and more`, origin),
  "/shorter": async (origin) => new Response((await origin.text()).slice(0, 3), origin),
  "/rewritten": (origin) =>
    new HTMLRewriter().on("p", { element: (element) => void element.append(" again") }).transform(origin),
  "/packed": (origin) =>
    new Response(origin.body?.pipeThrough(new CompressionStream("gzip")), {
      headers: { "content-encoding": "gzip" },
      encodeBody: "manual",
    }),
  "/piped": (origin) => new Response(origin.body?.pipeThrough(new IdentityTransformStream()), origin),
  "/cloned": (origin) => origin.clone(),
  "/copied": (origin) => new Response(origin.body, origin),
  "/locked": (origin) => {
    origin.body?.getReader();
    return origin;
  },
};

export default withLevee(
  { policy },
  {
    async fetch(request, /** @type {{ ORIGIN: Fetcher }} */ env) {
      const origin = await env.ORIGIN.fetch(request);
      return ANSWERS[new URL(request.url).pathname]?.(origin) ?? origin;
    },
  },
);
