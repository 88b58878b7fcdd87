// The buttons that stand beside a client, a network, a user agent or a path. A viewer gets none.

import { block, override, unblock } from "./changes.js";
import { button, element } from "./dom.js";
import { isAddress } from "./format.js";
import { mayChange, state } from "./state.js";

/** @param {string} verb @param {string} name @param {() => void} start */
export const changeButton = (verb, name, start) =>
  mayChange() && button(verb, start, { "aria-label": `${verb} ${name}`, disabled: !state.isConnected });

/** @param {string} name @param {RuleTarget | null} target */
export const blockButton = (name, target) => target && changeButton("Block", name, () => block(name, target));

/** Only an account has limits to override. @param {string} name @param {RuleTarget | null} target */
export function clientButtons(name, target) {
  const client = target?.targets?.[0];
  if (!client || !mayChange()) return blockButton(name, target);
  return element(
    "span",
    { class: "buttons" },
    blockButton(name, target),
    changeButton("Unblock", name, () => unblock(name, client)),
    !isAddress(client) && changeButton("Override", name, () => override(name, client)),
  );
}
