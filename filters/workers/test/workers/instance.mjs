// A handler that is an instance of a class, with an onExcess that fails.

import { withLevee } from "levee-workers";
import policy from "./levee.json";

class Job {
  #runs = 0;

  scheduled() {
    this.#runs += 1;
  }

  get runs() {
    return this.#runs;
  }
}

class Site extends Job {
  fetch() {
    return new Response(`${this.runs} runs`);
  }
}

/** @type {import("levee-workers").Options["onExcess"]} */
const onExcess = (_excess, request) => {
  if (request.url.endsWith("/later")) return Promise.reject(new Error("rejected on purpose"));
  throw new Error("thrown on purpose");
};

const limited = withLevee({ policy, onExcess }, new Site());

/** @type {typeof limited} */
export default {
  fetch(request, env, context) {
    // Bare workerd has no cron triggers.
    if (request.url.endsWith("/cron")) limited.scheduled?.(/** @type {any} */ ({}), env, context);
    return limited.fetch(request, env, context);
  },
};
