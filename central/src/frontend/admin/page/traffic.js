// The lists of clients, networks, user agents and paths.

import { blockButton, clientButtons } from "./buttons.js";
import { button, element } from "./dom.js";
import { clock, duration, figure, percent, units } from "./format.js";
import { isInformed, NO_PROXY, noneReported } from "./health.js";
import { card, growingTable, nothing } from "./lists.js";
import { lookUp } from "./lookup.js";
import { nameOf } from "./records.js";

/** @import { Column } from "./lists.js" */

export const SOURCES = /** @type {const} */ ([
  { id: "user_agents", title: "User agents", noun: "User agent" },
  { id: "networks", title: "Networks", noun: "Network" },
  { id: "paths", title: "Paths", noun: "Path" },
]);

const THINGS = {
  busiest: "requests",
  refused: "refusals",
  shadow_refused: "such requests",
  tagged: "tagged requests",
};

/** @type {Column[]} */
export const SOURCE_COLUMNS = [
  ["Requests", "number"],
  ["Now", "number"],
  ["Before", "number"],
  ["Actions", "actions"],
];

/** Whether its share has at least doubled, and by ten points or more. @param {SourceRow} row */
export const hasGrown = ({ share, share_before }) =>
  share_before !== null && share >= 2 * share_before && share - share_before >= 0.1;

/** @param {number} share @param {string} [mark] */
function shareBar(share, mark = "") {
  const bar = element(
    "svg",
    { viewBox: "0 0 1 1", preserveAspectRatio: "none", "aria-hidden": "true" },
    element("rect", { width: share, height: 1 }),
  );
  return element("span", { class: "share" }, mark + percent(share), bar);
}

/** @param {number} requests @param {boolean} isExact */
const amount = (requests, isExact) => `${isExact ? "" : "≈"}${figure(requests)}`;

/** @param {SourceRow} row */
export const sourceCells = (row) => [
  amount(row.requests, row.is_exact),
  shareBar(row.share, hasGrown(row) ? "▲\u00a0" : ""),
  row.share_before !== null && percent(row.share_before),
  blockButton(row.name, row.rule_target),
];

/** A key made of a secret's hash, or of several parts, names nobody who could be looked up. @param {Named} row */
function clientName({ client, rule_target }) {
  const name = rule_target?.targets?.[0];
  if (!name) return nameOf(client);
  const link = button("", () => lookUp(name), { class: "link" });
  link.append(nameOf(client));
  return link;
}

/** @param {Overview} overview @param {keyof typeof THINGS} list @param {string} id @param {string} title */
export function clientsCard(overview, list, id, title) {
  if (!overview[list].length) return card(id, title, nothing(noneReported(overview, THINGS[list])));
  const whole = {
    busiest: overview.requests,
    refused: overview.refused_requests,
    shadow_refused: 0,
    tagged: 0,
  }[list];
  /** @type {Column[]} */
  const columns = [
    ["Client", "name"],
    ["Requests", "number"],
    ["Share", "number"],
    ["Actions", "actions"],
  ];
  const rows = growingTable(id, overview[list], overview.totals[list], columns, (row) => ({
    key: `${row.client} ${row.policy}`,
    cells: [
      element("span", {}, clientName(row), row.policy && element("small", {}, row.policy)),
      amount(row.requests, !row.is_estimate),
      // An estimate can come out above the exact total.
      whole > 0 && shareBar(Math.min(1, row.requests / whole)),
      clientButtons(row.client, row.rule_target),
    ],
  }));
  return card(id, title, ...rows);
}

/** @param {Overview} overview @param {(typeof SOURCES)[number]} source @param {"busiest" | "refused"} ranking */
export function sourceCard(overview, { id, title, noun }, ranking) {
  const sources = overview[id][ranking];
  if (!sources.length) {
    const things = `${ranking === "refused" ? "refused " : ""}${title.toLowerCase()}`;
    return card(id, title, nothing(noneReported(overview, things)));
  }
  const total = overview.totals[`${id}.${ranking}`];
  const rows = growingTable(id, sources, total, [[noun, "name"], ...SOURCE_COLUMNS], (row) => ({
    key: row.name,
    isMarked: hasGrown(row),
    cells: [nameOf(row.name), ...sourceCells(row)],
  }));
  return card(id, title, ...rows);
}

/** A penalty or a spent quota can be older than the limiter's memory. @param {Overview} overview */
function noneSince(overview) {
  if (!isInformed(overview)) return nothing(NO_PROXY);
  return nothing(
    `None reported since ${clock(overview.known_since)}. An earlier one shows at its client's next request.`,
  );
}

/** @param {Overview} overview @param {"blocks" | "near_quota"} list */
const fullNote = (overview, list) =>
  overview.full_lists.includes(list) && nothing("The limiter's list is full, so there may be more.");

/** @param {Overview} overview */
export function penaltiesCard(overview) {
  /** @type {Column[]} */
  const columns = [
    ["Client", "name"],
    ["Policy", "word"],
    ["Ends in", "number"],
    ["Actions", "actions"],
  ];
  const rows = growingTable("blocks", overview.blocks, overview.totals.blocks, columns, (row) => ({
    key: `${row.client} ${row.policy}`,
    cells: [
      clientName(row),
      row.policy,
      duration(row.blocked_seconds),
      clientButtons(row.client, row.rule_target),
    ],
  }));
  return card(
    "blocks",
    "Blocked by a penalty",
    ...(overview.blocks.length ? rows : [noneSince(overview)]),
    fullNote(overview, "blocks"),
  );
}

/** @param {Overview} overview */
export function quotasCard(overview) {
  /** @type {Column[]} */
  const columns = [
    ["Account", "name"],
    ["Left", "number"],
    ["Resets in", "number"],
    ["Actions", "actions"],
  ];
  const rows = growingTable("quotas", overview.near_quota, overview.totals.near_quota, columns, (row) => ({
    key: `${row.client} ${row.policy}`,
    cells: [
      element("span", {}, clientName(row), element("small", {}, row.policy)),
      `${units(row, row.remaining)} of ${units(row, row.limit)}`,
      duration(row.reset_seconds),
      clientButtons(row.client, row.rule_target),
    ],
  }));
  return card(
    "quotas",
    "Near a quota",
    ...(overview.near_quota.length ? rows : [noneSince(overview)]),
    fullNote(overview, "near_quota"),
  );
}
