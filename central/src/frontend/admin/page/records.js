// What operators have done: the live rules, and the audit log.

import { problemOf } from "./api.js";
import { changeButton } from "./buttons.js";
import { removeRule } from "./changes.js";
import { element, notice } from "./dom.js";
import { clock, duration, isAddress } from "./format.js";
import { card, nothing, pager, table } from "./lists.js";

/** @import { Reply } from "./api.js" */
/** One page of a list, as it was asked for. @typedef {Reply & {offset: number}} Page */

/** Keeps an address on one line, and a client's text from reordering what is around it. @param {string} name */
export const nameOf = (name) => element("bdi", { class: isAddress(name) && "address" }, name);

/** @param {Page} page @param {number} now */
export function rulesCard(page, now) {
  if (page.status !== 200)
    return card("rules", "Live rules", notice("warning", "Not known. ", problemOf(page)));
  const { rules, total } = page.body;
  if (!total) return card("rules", "Live rules", nothing("No live rules. Only the policy file applies."));
  return card(
    "rules",
    "Live rules",
    rulesTable(rules, now),
    pager("rules", page.offset, rules.length, total),
  );
}

/** @param {Rule[]} rules @param {number} now */
export const rulesTable = (rules, now) =>
  table(
    [
      ["Target", "name"],
      ["Rule", "word"],
      ["Ends in", "word"],
      ["By", "word"],
      ["Reason", "text"],
      ["Actions", "actions"],
    ],
    rules.map((rule) => ({
      key: rule.id,
      cells: [
        nameOf(rule.target),
        element(
          "span",
          { class: `badge ${rule.kind}` },
          [rule.kind, rule.policy, rule.limit].filter(Boolean).join(" "),
        ),
        element("span", { title: clock(rule.expires_at) }, duration((rule.expires_at - now) / 1000)),
        rule.by,
        rule.reason,
        changeButton("Remove", `the ${rule.kind} of ${rule.target}`, () => removeRule(rule)),
      ],
    })),
  );

/** @param {Page} page */
export function auditCard(page) {
  if (page.status !== 200)
    return card("audit", "Audit log", notice("warning", "Not known. ", problemOf(page)));
  /** @type {{entries: AuditEntry[], total: number}} */
  const { entries, total } = page.body;
  if (!total) return card("audit", "Audit log", nothing("No change is on record."));
  const rows = entries.map(({ at, by, action, target, details, reason }) => ({
    key: `${at} ${action} ${target}`,
    cells: [target && nameOf(target), action, clock(at), by, details, reason],
  }));
  /** @type {import("./lists.js").Column[]} */
  const columns = [
    ["Target", "name"],
    ["Change", "word"],
    ["Time", "word"],
    ["By", "word"],
    ["Details", "text"],
    ["Reason", "text"],
  ];
  return card("audit", "Audit log", table(columns, rows), pager("audit", page.offset, entries.length, total));
}
