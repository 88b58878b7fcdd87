// Each change that an operator can make: what its dialog asks, and what it sends.

import { get, post, problemOf, sentence, withQuery } from "./api.js";
import { field, propose, textInput } from "./dialog.js";
import { element, notice } from "./dom.js";
import { clock, count, duration, figure, percent } from "./format.js";

/** @import { Values } from "./dialog.js" */

const DURATIONS = { "10m": "10 minutes", "1h": "1 hour", "6h": "6 hours", "1d": "1 day", "7d": "7 days" };

/** @param {keyof typeof DURATIONS} usual */
function durationField(usual) {
  const options = Object.entries(DURATIONS).map(([value, words]) =>
    element("option", { value, selected: value === usual }, words),
  );
  return field("For", element("select", { name: "for" }, ...options));
}

/** @param {{rules: Rule[]}} body */
function ruleOutcome({ rules: [rule] }) {
  return `The ${rule.kind} lasts until ${clock(rule.expires_at)}. Proxies pick it up within five seconds.`;
}

/** @param {string} name @param {RuleTarget} target */
export function block(name, target) {
  const conditions =
    target.when &&
    field(
      "Requests where",
      element(
        "textarea",
        { name: "when", rows: 2, required: true, spellcheck: "false" },
        target.when.join("\n"),
      ),
      "One condition on each line. * stands for any text.",
    );
  const throttle = field(
    "Throttle instead",
    textInput("limit", { placeholder: "such as 30/1m" }),
    "Optional. Past this rate, each address gets 429.",
  );
  const ruleOf = (/** @type {Values} */ values) => ({
    ...(target.when ? { when: values.when.split(/\s*\n\s*/) } : target),
    for: values.for,
    limit: values.limit || undefined,
    reason: values.reason || undefined,
  });
  propose({
    verb: "Block",
    // The conditions can be edited, after which the row's name would no longer describe the rule.
    subject: target.when ? "matching requests" : name,
    effect:
      "Every proxy answers these requests with 403 until the rule ends or is removed. Exempt clients still pass.",
    fields: [
      ...(conditions ? [conditions] : []),
      element("div", { class: "pair" }, durationField("1h"), throttle),
    ],
    preview: (values) => previewBlock({ ...ruleOf(values), dry_run: true }),
    send: (values) => post("block", { ...ruleOf(values), force: Boolean(values.force) }),
    outcome: ruleOutcome,
  });
}

/** @param {object} dryRun */
async function previewBlock(dryRun) {
  const unforced = await post("block", dryRun);
  const isGuarded = unforced.body.needs_force;
  // A guard's response has no count, and that is when the operator needs it most.
  const reply = isGuarded ? await post("block", { ...dryRun, force: true }) : unforced;
  if (reply.status !== 200) return [notice("warning", problemOf(reply))];
  /** @type {string[]} */
  const notes = isGuarded ? ["This may be a slip, so it needs a second confirmation."] : reply.body.notes;
  return [matchNotice(reply.body.matched), ...notes.map((note) => notice("warning", sentence(note)))];
}

/** @param {Matched | null} matched */
function matchNotice(matched) {
  if (!matched?.of) return notice("info", "It is not known how many recent requests this would match.");
  const { requests, of, seconds, is_exact } = matched;
  return notice(
    "info",
    "This would have matched ",
    element("b", {}, `${is_exact ? "" : "about "}${figure(requests)} of ${count(of, "request")}`),
    ` (${percent(requests / of)}) in the last ${duration(seconds)}.`,
  );
}

/** @param {string} name @param {string} target */
export function unblock(name, target) {
  propose({
    verb: "Unblock",
    subject: name,
    effect: "This ends its live blocks and running penalties on every proxy. Its limits go on applying.",
    fields: [],
    send: ({ reason }) => post("unblock", { target, reason: reason || undefined }),
    outcome: ({ removed }) =>
      `Proxies end its penalties within five seconds. Live rules removed: ${figure(removed.length)}.`,
  });
}

/** @param {string} name @param {string} account */
export async function override(name, account) {
  // The account's own policies are offered. If they cannot be fetched, the operator types one.
  const reply = await get("usage", { name: account });
  /** @type {UsageLine[]} */
  const lines = reply.body.limits ?? [];
  // Those in which the account has a counter of its own come first.
  const own = lines.filter((line) => line.used !== null);
  const policies = [...new Set([...own, ...lines].map((line) => line.policy))];
  const policy = policies.length
    ? element(
        "select",
        { name: "policy" },
        ...policies.map((name) => element("option", { value: name }, name)),
      )
    : textInput("policy", { required: true });
  const limit = textInput("limit", { required: true, value: "2x" });
  propose({
    verb: "Override",
    subject: name,
    effect: "This gives the account another limit under one policy, until the override ends or is removed.",
    fields: [
      field("Policy", policy),
      element(
        "div",
        { class: "pair" },
        durationField("1d"),
        field("Limit", limit, "A number, a multiple such as 2x, or unlimited."),
      ),
    ],
    send: (values) => post("override", { ...values, account, reason: values.reason || undefined }),
    outcome: ruleOutcome,
  });
}

/** @param {Rule} rule */
export function removeRule(rule) {
  propose({
    verb: "Remove",
    subject: `the ${rule.kind} of ${rule.target}`,
    effect: `Left alone, it ends at ${clock(rule.expires_at)}.`,
    fields: [],
    send: ({ reason }) => post("rules/remove", { id: rule.id, reason: reason || undefined }),
    outcome: () => "The rule is removed. Proxies drop it within five seconds.",
  });
}

/** @param {string} name @param {string} account */
export function reset(name, account) {
  propose({
    verb: "Reset",
    subject: name,
    effect: "This clears the account's usage and its penalties, but not its history. It cannot be undone.",
    fields: [],
    send: ({ reason }) => post(withQuery("reset", { name: account, reason })),
    outcome: (/** @type {Usage} */ { not_reset }) =>
      not_reset.length
        ? `The usage is cleared, except under ${not_reset.join(", ")}.`
        : "The usage is cleared.",
  });
}
