// Cards and tables, and the footers that say how long a list is and lead to the rest of it.

import { button, element } from "./dom.js";
import { figure } from "./format.js";
import { redraw, refetch, state } from "./state.js";

/** @import { Child } from "./dom.js" */
/** A heading, and the class of the column's cells. @typedef {[string, "name" | "text" | "number" | "word" | "actions"]} Column */
/** @typedef {{key: string, cells: Child[], isMarked?: boolean}} Row */

export const SHORT_LIST = 6;
export const PAGE_LENGTH = 10;
/** The most rows that the API gives of one list. */
const LONGEST_LIST = 1000;

/** @param {string} id @param {string} title @param {...Child} children */
export const card = (id, title, ...children) =>
  element("section", { id, class: "card", tabindex: -1 }, element("h3", {}, title), ...children);

/** @param {string} text */
export const nothing = (text) => element("p", { class: "empty" }, text);

/** A column that is empty in every row is left out. @param {Column[]} columns @param {Row[]} rows */
export function table(columns, rows) {
  const used = [...columns.entries()].filter(([index]) => rows.some(({ cells }) => cells[index]));
  const headings = used.map(([, [label, kind]]) => element("th", { class: kind, scope: "col" }, label));
  const lines = rows.map(({ key, cells, isMarked }) =>
    element(
      "tr",
      { "data-key": key, class: isMarked && "marked" },
      ...used.map(([index, [label, kind]]) =>
        element("td", { class: kind, "data-key": label, "data-label": label }, cells[index]),
      ),
    ),
  );
  return element(
    "table",
    {},
    element("thead", {}, element("tr", {}, ...headings)),
    element("tbody", {}, ...lines),
  );
}

/**
 * The first rows of a list, with buttons that show more or fewer.
 * @template T
 * @param {string} id @param {T[]} items @param {number | undefined} total How many the limiter holds, if it sent only some.
 * @param {Column[]} columns @param {(item: T) => Row} rowOf
 */
export function growingTable(id, items, total, columns, rowOf) {
  const length = state.lengths.get(id) ?? SHORT_LIST;
  const shown = items.slice(0, length);
  const all = total ?? items.length;
  if (all <= SHORT_LIST) return [table(columns, shown.map(rowOf))];
  const resize = (/** @type {number} */ wanted) => {
    state.lengths.set(id, Math.min(wanted, LONGEST_LIST));
    redraw();
    refetch();
  };
  const footer = element(
    "footer",
    {},
    element(
      "span",
      {},
      shown.length < all ? `${shown.length} of ${figure(all)}` : `All ${figure(all)} on record`,
    ),
    length > SHORT_LIST && button("Show fewer", () => resize(SHORT_LIST)),
    length < Math.min(all, LONGEST_LIST) && button("Show more", () => resize(length * 4)),
  );
  return [table(columns, shown.map(rowOf)), footer];
}

/** @param {"rules" | "audit"} id @param {number} offset @param {number} length @param {number} total */
export function pager(id, offset, length, total) {
  if (length === total) return null;
  const turnTo = (/** @type {number} */ wanted) => {
    state.offsets[id] = Math.max(0, wanted);
    refetch();
  };
  const range = `${figure(offset + 1)} to ${figure(offset + length)} of ${figure(total)}`;
  return element(
    "footer",
    {},
    element("span", {}, range),
    offset > 0 && button("Newer", () => turnTo(offset - PAGE_LENGTH)),
    offset + length < total && button("Older", () => turnTo(offset + PAGE_LENGTH)),
  );
}
