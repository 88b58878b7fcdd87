// The panel that shows one account's or address's limits and live rules. It refreshes with the page.

import { get, problemOf } from "./api.js";
import { changeButton, clientButtons } from "./buttons.js";
import { reset } from "./changes.js";
import { byId, element, notice, show } from "./dom.js";
import { duration, policyTitle, units } from "./format.js";
import { card, nothing, table } from "./lists.js";
import { nameOf, rulesTable } from "./records.js";

/** @import { Reply } from "./api.js" */

const ACCESS = {
  exempt: "The policy file exempts it from every limit and live block.",
  denied: "The policy file denies it.",
};

/** How many of each policy's latest periods the history shows. */
const PERIODS_SHOWN = 14;

const panel = /** @type {HTMLDialogElement} */ (byId("lookup"));
let wanted = "";
/** How far the limiter's clock is ahead of the browser's. */
let clockOffset = 0;

/** @param {string} name */
export function lookUp(name) {
  wanted = name.trim();
  show(byId("found"), heading("Looking up…"));
  panel.showModal();
  refreshLookup();
}

/** @param {number} [limiterTime] */
export async function refreshLookup(limiterTime) {
  if (limiterTime) clockOffset = limiterTime - Date.now();
  if (!panel.open) return;
  const name = wanted;
  const [usage, rules] = await Promise.all([get("usage", { name }), get("rules", { target: name })]);
  if (name !== wanted) return;
  // What was typed is not repeated after a failure, as it may be an API key.
  if (usage.status !== 200) show(byId("found"), heading("No result"), notice("warning", problemOf(usage)));
  else show(byId("found"), ...findings(name, usage.body, rules));
}

/** @param {string | Node} title */
const heading = (title) => element("h2", { id: "whose" }, title);

/** @param {string} name @param {Usage} usage @param {Reply} rules */
function findings(name, usage, rules) {
  // An address may have been asked about with a prefix, which a rule must keep.
  const title = usage.account ?? name;
  const kind = usage.account ? "Account" : "Address";
  const tier =
    usage.tier &&
    (usage.account ? ` in the tier ${usage.tier}` : `. Without a key, its tier is ${usage.tier}`);
  const penalties = usage.limits.filter((line) => line.blocked_seconds);
  /** @type {Rule[]} */
  const live = rules.body.rules ?? [];
  const isBlockedByRule = usage.access !== "exempt" && live.some((rule) => rule.kind === "block");
  const standing = [
    !usage.account &&
      name.includes("/") &&
      notice("info", "The limits are those of the network's first address."),
    isBlockedByRule && notice("bad", "Blocked by a live rule."),
    !isBlockedByRule && usage.access !== "limited" && notice("warning", ACCESS[usage.access]),
    ...penalties.map((line) =>
      notice("bad", `Blocked by a penalty under ${line.policy}, for ${duration(line.blocked_seconds)} more.`),
    ),
  ];
  return [
    heading(nameOf(title)),
    element("p", { id: "kind", class: "quiet" }, `${kind}${tier ?? ""}.`),
    element("div", { id: "standing" }, ...standing),
    element(
      "div",
      { id: "remedies" },
      clientButtons(title, { targets: [name] }),
      usage.account && changeButton("Reset usage", `of ${title}`, () => reset(title, name)),
    ),
    usage.access === "limited" &&
      card(
        "limits",
        "Limits",
        usage.limits.length ? limitsTable(usage.limits) : nothing("No limit applies."),
      ),
    usage.counters.length > 0 && card("counters", "Counters", countersTable(usage)),
    usage.history.length > 0 && card("history", "History", historyTable(usage.history)),
    card("own-rules", "Live rules", ownRules(rules)),
  ];
}

/** @param {Reply} reply */
function ownRules(reply) {
  if (reply.status !== 200) return notice("warning", "Not known. ", problemOf(reply));
  if (!reply.body.total)
    return nothing("No live rule names it. A rule on a user agent or a path may still match.");
  return rulesTable(reply.body.rules, Date.now() + clockOffset);
}

/** @param {UsageLine[]} lines */
const limitsTable = (lines) =>
  table(
    [
      ["Policy", "name"],
      ["Limit", "word"],
      ["Used", "number"],
      ["Left", "number"],
      ["Resets in", "number"],
      ["Note", "text"],
    ],
    lines.map((line) => ({
      key: policyTitle(line.policy, line.tiers),
      cells: [
        element(
          "span",
          {},
          policyTitle(line.policy, line.tiers),
          element("small", {}, line.routes.join(" ")),
        ),
        allowance(line),
        line.used !== null && units(line, line.used),
        line.remaining !== null && units(line, line.remaining),
        line.reset_seconds !== null && duration(line.reset_seconds),
        [line.unit && `in ${line.unit}s`, line.note].filter(Boolean).join(", "),
      ],
    })),
  );

/** @param {Usage} usage */
function countersTable({ counters, partly_listed }) {
  const listed = table(
    [
      ["Policy", "name"],
      ["Counter", "text"],
      ["Used", "number"],
      ["Left", "number"],
    ],
    counters.map((line) => ({
      key: `${line.policy} ${line.counter}`,
      cells: [line.policy, line.counter, units(line, line.used), units(line, line.remaining)],
    })),
  );
  const more = partly_listed.map((policy) => notice("info", `It has more counters under ${policy}.`));
  return element("div", {}, listed, ...more);
}

/** @param {UsageRow[]} history */
function historyTable(history) {
  const time = (/** @type {string} */ text) => text.replace(/T00:00:00Z|:00Z/, "").replace("T", " ");
  const recent = history.filter((row, index) => history[index - PERIODS_SHOWN]?.policy !== row.policy);
  return table(
    [
      ["Policy", "name"],
      ["From (UTC)", "word"],
      ["Until", "word"],
      ["Used", "number"],
      ["Limit", "number"],
      ["Overage", "number"],
    ],
    recent.map((row) => ({
      key: `${row.policy} ${row.period_start}`,
      cells: [
        row.policy,
        time(row.period_start),
        time(row.period_end),
        units(row, row.used),
        row.limit === null ? "unlimited" : units(row, row.limit),
        row.overage > 0 && units(row, row.overage),
      ],
    })),
  );
}

/** @param {UsageLine} line */
function allowance(line) {
  const { limit, window, burst } = line;
  if (limit === null) return "unlimited";
  const period = window ? `per ${window}` : "at a time";
  return element(
    "span",
    {},
    `${units(line, limit)} ${period}`,
    burst > 0 && element("small", {}, `burst ${units(line, burst)}`),
  );
}

byId("close-lookup").addEventListener("click", () => panel.close());
// A click on the backdrop counts as a click on the dialog itself, outside its box.
panel.addEventListener("click", ({ target, clientX }) => {
  if (target === panel && clientX < panel.getBoundingClientRect().left) panel.close();
});
