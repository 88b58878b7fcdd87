import { hasPlainAuthority } from "./authority.js";
import { Driver } from "./driver.js";
import { exchange } from "./exchange.js";
import { checkHandler, copyHandler, type Handler } from "./handler.js";
import { Invocation } from "./invocation.js";
import type { LeveeEnv } from "./limiter.js";
import { Plugin } from "./plugin.js";
import { BAD_HOST, toResponse } from "./reply.js";
import type { Excess } from "./stream.js";

export type { Excess, Handler, LeveeEnv };

export interface Options<Env = unknown> {
  /** The policy file, parsed or as text. */
  policy: string | object;
  /** Names this Worker in its reports to the limiter. */
  name?: string;
  /** Called for each request that is refused by a policy, tagged, or over a shadow policy. */
  onExcess?(excess: Excess, request: Request, env: Env, context: ExecutionContext): void;
}

/**
 * Puts Levee before a Worker's `fetch`, and leaves its other handlers as they are. Call it once, in
 * global scope. It throws if the handler has no `fetch`, or if the policy file has a fault or needs
 * something that Workers lack.
 */
export function withLevee<Env = unknown>(options: Options<Env>, handler: Handler<Env>): Handler<Env> {
  checkHandler(handler);
  const plugin = new Plugin(options.policy, options.name ?? "worker");
  let driver: Driver | undefined;
  return {
    ...copyHandler(handler),
    fetch(request, env, context) {
      if (!hasPlainAuthority(request)) return Promise.resolve(toResponse(BAD_HOST, request));
      if (!driver || driver.guest.hasTrapped) driver = new Driver(plugin.start());
      return exchange(driver, {
        request,
        invocation: new Invocation(env as LeveeEnv, context),
        forward: (request) => handler.fetch(request, env, context),
        onExcess: (excess) => options.onExcess?.(excess, request, env, context),
      });
    },
  };
}
