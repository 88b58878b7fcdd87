// A class where an object belongs.

import { WorkerEntrypoint } from "cloudflare:workers";
import { withLevee } from "levee-workers";
import policy from "./levee.json";

class Site extends WorkerEntrypoint {
  /** @override */
  fetch() {
    return new Response("Hello");
  }
}

// @ts-expect-error Only those who check types are told before they run it.
export default withLevee({ policy }, Site);
