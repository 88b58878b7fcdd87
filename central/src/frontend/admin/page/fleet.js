// The list of proxies and limiters.

import { element } from "./dom.js";
import { duration } from "./format.js";
import { card, growingTable, nothing } from "./lists.js";

const TONES = { serving: "good", idle: "", silent: "warning", gone: "bad" };

/** @param {MemberRow} member */
const isWell = (member) => member.state !== "gone" && member.has_same_file && !member.problems.length;

/** @param {MemberRow["adaptive"][number]} state */
function adaptiveBadge({ policy, limit, is_overloaded }) {
  const text = `${policy}: ${limit} in flight${is_overloaded ? ", overloaded" : ""}`;
  return element("span", { class: is_overloaded ? "badge warning" : "badge" }, text);
}

/** @param {Overview} overview */
export function fleetCard({ proxies, limiters }) {
  const title = "Proxies and limiters";
  // Those in trouble come first, so that a long list does not hide them.
  const members = [...proxies, ...limiters].sort((one, other) => Number(isWell(one)) - Number(isWell(other)));
  if (!members.length) return card("members", title, nothing("Nothing has reported."));
  /** @type {import("./lists.js").Column[]} */
  const columns = [
    ["Name", "name"],
    ["Kind", "word"],
    ["State", "word"],
    ["Last heard", "word"],
    ["Policy file", "word"],
    ["Table used", "number"],
    ["Adaptive limit", "text"],
    ["Problems", "text"],
  ];
  const rows = growingTable("members", members, undefined, columns, (member) => ({
    key: member.name,
    cells: [
      member.name,
      member.state ? "proxy" : "limiter",
      member.state && element("span", { class: `badge ${TONES[member.state]}` }, member.state),
      `${duration(member.silent_seconds)} ago`,
      member.has_same_file ? "same" : element("span", { class: "badge warning" }, "differs"),
      member.table_percent !== null && `${member.table_percent}%`,
      member.adaptive.length > 0 && element("span", {}, ...member.adaptive.map(adaptiveBadge)),
      member.problems.join(" "),
    ],
  }));
  return card("members", title, ...rows);
}
