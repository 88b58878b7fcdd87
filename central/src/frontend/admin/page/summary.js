// The top of the page: the verdict, what has grown, and the main figures.

import { element } from "./dom.js";
import { duration, figure, percent, rate } from "./format.js";
import { isInformed, runningProxies } from "./health.js";
import { card, table } from "./lists.js";
import { nameOf } from "./records.js";
import { hasGrown, SOURCE_COLUMNS, SOURCES, sourceCells } from "./traffic.js";

const UNKNOWN = "–";
const MOST_GROWN = 4;

/** @param {import("./health.js").Verdict} verdict */
export const healthCard = ({ tone, headline, details }) =>
  element(
    "section",
    { id: "health", class: `card ${tone}`, role: "status" },
    element("h2", {}, headline),
    ...details.map((detail) => element("p", {}, detail)),
  );

/** @param {string} id @param {string} label @param {string} value @param {string} note */
const tile = (id, label, value, note) =>
  element(
    "div",
    { id: `tile-${id}`, class: "card" },
    element("dt", {}, label),
    element("dd", {}, element("b", {}, value), element("small", {}, note)),
  );

/** @param {import("./board.js").Snapshot} snapshot */
export function tiles({ dashboard: { overview, now }, rules }) {
  const { requests, refused_requests: refused, denied } = overview;
  const seconds = Math.max(1, (now - overview.counted_since) / 1000);
  /** @param {string} id @param {string} label @param {number} number @param {string} note */
  const traffic = (id, label, number, note) =>
    isInformed(overview) ? tile(id, label, figure(number), note) : tile(id, label, UNKNOWN, "not known");
  return element(
    "dl",
    { id: "tiles" },
    traffic(
      "requests",
      "Requests",
      requests,
      `in ${duration(seconds)}, ${rate(requests / seconds)} a second`,
    ),
    traffic(
      "refused",
      "Refused",
      refused,
      refused ? `${percent(refused / requests)} of requests` : "none reported",
    ),
    traffic("denied", "Denied", denied, "refused with 403"),
    rules.status === 200
      ? tile("rules", "Live rules", figure(rules.body.total), "blocks, throttles, overrides")
      : tile("rules", "Live rules", UNKNOWN, "not known"),
    tile(
      "proxies",
      "Proxies reporting",
      figure(runningProxies(overview).length),
      proxyStates(overview.proxies),
    ),
  );
}

/** @param {MemberRow[]} proxies */
function proxyStates(proxies) {
  const counts = ["serving", "idle", "silent", "gone"].flatMap((wanted) => {
    const { length } = proxies.filter(({ state }) => state === wanted);
    return length ? `${figure(length)} ${wanted}` : [];
  });
  return counts.join(", ") || "none heard from";
}

/** Lifts the rows that have grown most out of the lists of the busiest. @param {Overview} overview */
export function growthCard(overview) {
  const grown = SOURCES.flatMap(({ id, noun }) =>
    overview[id].busiest.filter(hasGrown).map((row) => ({ noun, row })),
  );
  if (!grown.length) return null;
  const rise = (/** @type {SourceRow} */ row) => row.share - (row.share_before ?? 0);
  const rows = grown
    .sort((one, other) => rise(other.row) - rise(one.row))
    .slice(0, MOST_GROWN)
    .map(({ noun, row }) => ({
      key: `${noun} ${row.name}`,
      isMarked: true,
      cells: [element("span", {}, nameOf(row.name), element("small", {}, noun)), ...sourceCells(row)],
    }));
  return card("grown", "Grown sharply", table([["Name", "name"], ...SOURCE_COLUMNS], rows));
}
