// Numbers and times as the page writes them. A no-break space keeps each number with its unit.

/** @param {number | null} number */
export const figure = (number) => number?.toLocaleString("en") ?? "–";

/** @param {number} number @param {string} one @param {string} [many] */
export const count = (number, one, many = `${one}s`) => `${figure(number)}\u00a0${number === 1 ? one : many}`;

/** A number in a limit's own unit, which may be money. @param {{is_money?: boolean}} limit @param {number} number */
export const units = ({ is_money }, number) =>
  is_money
    ? number.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 6 })
    : figure(number);

/** @param {number} perSecond */
export const rate = (perSecond) =>
  perSecond.toLocaleString(
    "en",
    perSecond < 10 ? { maximumSignificantDigits: 2 } : { maximumFractionDigits: 0 },
  );

/** Never rounds some to none, or most to all. @param {number} share */
export function percent(share) {
  if (share > 0 && share < 0.01) return "<1%";
  if (share > 0.99 && share < 1) return ">99%";
  return `${Math.round(share * 100)}%`;
}

/** @param {number | null} seconds */
export function duration(seconds) {
  if (seconds === null) return "–";
  if (seconds < 120) return `${Math.max(0, Math.round(seconds))}\u00a0s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)}\u00a0min`;
  if (seconds < 172800) return `${Math.round(seconds / 3600)}\u00a0h`;
  return `${Math.round(seconds / 86400)}\u00a0days`;
}

/** The time in the browser's zone, with the date unless that is today. @param {number} unixMs */
export function clock(unixMs) {
  const date = new Date(unixMs);
  const time = date.toLocaleTimeString("en", { hourCycle: "h23" });
  if (date.toDateString() === new Date().toDateString()) return time;
  return `${date.toLocaleDateString("en", { month: "short", day: "numeric" })}, ${time}`;
}

/** @param {string} policy @param {string[]} tiers */
export const policyTitle = (policy, tiers) => (tiers.length ? `${policy} · ${tiers.join(", ")}` : policy);

/** Whether this is an address or a network, and not an account's name. @param {string} name */
export const isAddress = (name) => /^(\d+(\.\d+){3}|[\da-f]*:[\da-f]*:[\da-f:.]*)(\/\d+)?$/i.test(name);
