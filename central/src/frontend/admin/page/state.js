// What the reader has chosen to see, and the two ways in which any part of the page asks for an update.

export const state = {
  /** @type {Operator | null} */
  operator: null,
  /** Whether the last refresh reached the limiter. */
  isConnected: false,
  /** @type {"busiest" | "refused"} */
  ranking: "busiest",
  /** How many rows each list shows, if the reader has asked for more. @type {Map<string, number>} */
  lengths: new Map(),
  /** Where the lists that come a page at a time begin. */
  offsets: { rules: 0, audit: 0 },
};

export const mayChange = () => state.operator?.role === "operator";

export const updates = new EventTarget();

/** Draws what is already known again. */
export const redraw = () => void updates.dispatchEvent(new Event("redraw"));

/** Asks the limiter now, without waiting for the next refresh. */
export const refetch = () => void updates.dispatchEvent(new Event("refetch"));
