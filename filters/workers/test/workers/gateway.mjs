// A gateway to a language model, in the ways that a handler may pass its response on.

import { withLevee } from "levee-workers";
import policy from "./levee.json";

export default withLevee(
  { policy },
  {
    async fetch(request, /** @type {{ ORIGIN: Fetcher }} */ env) {
      const how = new URL(request.url).searchParams.get("how");
      if (how === "signal") {
        await new Promise((resolve) => request.signal.addEventListener("abort", resolve));
        return env.ORIGIN.fetch("http://origin/left");
      }
      const init = /** @type {RequestInit} */ (how === "manual" ? { encodeResponseBody: "manual" } : {});
      const origin = await env.ORIGIN.fetch(request, init);
      if (how === "manual")
        return new Response(origin.body, { headers: origin.headers, encodeBody: "manual" });
      return how === "copied" ? new Response(origin.body, origin) : origin;
    },
  },
);
