// Runs Levee on bare workerd before an origin, for the scenarios that the harness and Envoy share.
// Answers carry the fields of Envoy's access log as x-levee-policy, x-levee-client and x-levee-shadow.

import { readFileSync } from "node:fs";
import { join } from "node:path";
import { PACKAGE } from "../scripts/build.mjs";
import { startWorkerd } from "./rig/workerd.mjs";

const [file, port, origin, limiter] = process.argv.slice(2);
if (!file || !port || !origin) {
  console.error("usage: serve.mjs POLICY_FILE LISTEN_PORT ORIGIN_HOST:PORT [LIMITER_HOST:PORT]");
  process.exit(2);
}

try {
  const worker = await startWorkerd({
    script: join(PACKAGE, "test/workers/proxy.mjs"),
    policy: readFileSync(file, "utf8"),
    policyAs: "text",
    address: `127.0.0.1:${port}`,
    texts: { LEVEE_TOKEN: process.env.LEVEE_TOKEN },
    services: { ORIGIN: origin, LEVEE_LIMITER: limiter },
    onLog: (text) => process.stderr.write(text),
  });
  console.log(`listening on http://127.0.0.1:${worker.port}`);
  await worker.exited;
  console.error("workerd has ended");
} catch (fault) {
  console.error(fault instanceof Error ? fault.message : fault);
}
process.exit(1);
