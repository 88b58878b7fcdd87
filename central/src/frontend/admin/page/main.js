// Signs in, and refreshes the page every two seconds.

import { forgetToken, get, keepToken, problemOf, token } from "./api.js";
import { board } from "./board.js";
import { byId, element, show } from "./dom.js";
import { health } from "./health.js";
import { PAGE_LENGTH, SHORT_LIST } from "./lists.js";
import { lookUp, refreshLookup } from "./lookup.js";
import { pointerAtRest } from "./pointer.js";
import { state, updates } from "./state.js";

const REFRESH_MS = 2000;

/** The last that was heard from the limiter. @type {import("./board.js").Snapshot | null} */
let snapshot = null;
/** Why the last refresh failed. @type {string | null} */
let failure = null;
/** Numbers the refreshes. Only the latest may draw, or start the next. */
let refreshes = 0;

/** @param {string} id */
const input = (id) => /** @type {HTMLInputElement} */ (byId(id));

function draw() {
  const verdict = health(snapshot?.dashboard, failure);
  show(byId("state"), element("span", { class: `pill ${verdict.tone}` }, verdict.label));
  document.title = `${verdict.label} · Levee`;
  show(byId("operator"), state.operator && `${state.operator.name} (${state.operator.role})`);
  byId("board").classList.toggle("stale", failure !== null);
  show(byId("board"), ...board(snapshot, verdict));
}

/** @param {"rules" | "audit"} list */
async function fetchPage(list) {
  const offset = state.offsets[list];
  const reply = await get(list, { offset, limit: PAGE_LENGTH });
  // The list has shrunk to less than this page.
  if (offset > 0 && reply.body.total <= offset) {
    state.offsets[list] = 0;
    return fetchPage(list);
  }
  return { ...reply, offset };
}

/** @param {{isAskedFor: boolean}} cause */
async function refresh({ isAskedFor }) {
  if (!token()) return;
  const number = ++refreshes;
  // This call goes alone, so that a wrong token counts as one failed sign-in. It is repeated because roles can change.
  const operator = await get("whoami");
  if (number !== refreshes) return;
  if (operator.status === 401) return lock(whyRefused(operator));
  const limit = Math.max(SHORT_LIST, ...state.lengths.values());
  const [dashboard, rules, audit] =
    operator.status === 200
      ? await Promise.all([get("dashboard", { limit }), fetchPage("rules"), fetchPage("audit")])
      : [operator];
  if (!isAskedFor) await pointerAtRest();
  if (number !== refreshes) return;

  if (dashboard.status === 200 && rules && audit) {
    state.operator = operator.body;
    snapshot = { dashboard: dashboard.body, rules, audit };
    failure = null;
  } else {
    failure = problemOf(dashboard);
  }
  state.isConnected = failure === null;
  setTimeout(() => number === refreshes && refresh({ isAskedFor: false }), REFRESH_MS);
  draw();
  refreshLookup(dashboard.body.now);
}

/** @param {import("./api.js").Reply} reply */
function whyRefused(reply) {
  if (!snapshot) return problemOf(reply);
  return (
    "The limiter no longer accepts this token. If levee run was restarted, it has a new one: " +
    "open the link that it printed, or enter the token here."
  );
}

/** @param {boolean} isLocked */
function setLocked(isLocked) {
  refreshes++;
  snapshot = failure = state.operator = null;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  byId("login").hidden = !isLocked;
  for (const id of ["board", "search", "session"]) byId(id).hidden = isLocked;
}

/** @param {string} [why] */
function lock(why) {
  forgetToken();
  setLocked(true);
  for (const id of ["board", "found", "state"]) show(byId(id));
  input("name").value = "";
  show(byId("why-locked"), why);
  document.title = "Locked · Levee";
  byId("token").focus();
}

function unlock() {
  setLocked(false);
  draw();
  refresh({ isAskedFor: true });
}

/** The link that `levee run` prints has the token in its fragment, which no server is sent. */
function takeTokenFromLink() {
  const linked = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!linked) return false;
  keepToken(linked);
  history.replaceState(null, "", location.pathname);
  return true;
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  keepToken(input("token").value);
  input("token").value = "";
  unlock();
});
byId("search").addEventListener("submit", (event) => {
  event.preventDefault();
  lookUp(input("name").value);
});
byId("lock").addEventListener("click", () => lock());
updates.addEventListener("redraw", draw);
updates.addEventListener("refetch", () => refresh({ isAskedFor: true }));
// Opening a link in a tab that already shows the page changes only the fragment, and loads nothing.
addEventListener("hashchange", () => takeTokenFromLink() && unlock());
// Browsers slow the timers of a hidden tab, so its figures may be a minute old.
document.addEventListener("visibilitychange", () => document.hidden || refresh({ isAskedFor: true }));

takeTokenFromLink();
if (token()) unlock();
else lock();
