// The dashboard. Whatever the limiter sends goes into the page as text nodes, and never as markup.

/** @typedef {string | Node} Cell */
/** @typedef {{client: string, policy: string | null, requests: number, is_estimate: boolean}} Client */
/** @typedef {{policy: string, tiers: string[], allowed: number, refused: number, shadow_refused: number, tagged: number}} Policy */
/** @typedef {{name: string, silent_seconds: number, has_same_file: boolean, table_percent: number | null, problems: string[]}} Member */
/**
 * @typedef {object} Overview
 * @property {Policy[]} policies
 * @property {Client[]} refused
 * @property {Client[]} shadow_refused
 * @property {Client[]} tagged
 * @property {Client[]} busiest
 * @property {{client: string, policy: string, blocked_seconds: number}[]} blocks
 * @property {{client: string, policy: string, limit: number, remaining: number, is_money?: boolean,
 *   reset_seconds: number}[]} near_quota
 * @property {Member[]} proxies
 * @property {Member[]} limiters
 * @property {string[]} problems
 */
/**
 * @typedef {object} Lookup
 * @property {string | null} account
 * @property {string | null} address
 * @property {string | null} tier
 * @property {string} access
 * @property {string[]} not_reset
 * @property {{policy: string, tiers: string[], routes: string[], limit: number | null, burst: number, window: string | null,
 *   used: number | null, remaining: number | null, reset_seconds: number | null, blocked_seconds: number | null,
 *   is_money?: boolean, note: string | null}[]} limits
 */

const REFRESH_MS = 2000;
const PATIENCE_MS = 8000;

let shownAccount = "";
let refreshedAt = "";
/** @type {ReturnType<typeof setTimeout> | undefined} */
let timer;

/** @param {string} id */
const part = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));
/** @param {number | null} number */
const figure = (number) => number?.toLocaleString("en") ?? "–";

/**
 * @param {{is_money?: boolean}} limit
 * @param {number | null} number
 */
function amount(limit, number) {
  if (!limit.is_money || number === null) return figure(number);
  return number.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 6 });
}

/** @param {number | null} seconds */
function duration(seconds) {
  if (seconds === null) return "–";
  if (seconds < 120) return `${seconds} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
}

/** @param {string} tag @param {Cell[]} children @param {object} [properties] */
function element(tag, children, properties) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** @param {string} id @param {string} ifEmpty @param {string[]} columns @param {Cell[][]} rows */
function showTable(id, ifEmpty, columns, rows) {
  const row = (/** @type {Cell[]} */ cells, tag = "td") =>
    element(
      "tr",
      cells.map((cell) => element(tag, [cell])),
    );
  const focused = part(id).contains(document.activeElement) ? document.activeElement?.textContent : null;
  part(id).replaceChildren(
    rows.length
      ? element("table", [row(columns, "th"), ...rows.map((cells) => row(cells))])
      : element("p", [ifEmpty], { className: "empty" }),
  );
  // A refresh must not take the keyboard's place away.
  [...part(id).querySelectorAll("button")]
    .find((button) => button.textContent === focused)
    ?.focus({ preventScroll: true });
}

/** Hashes of secrets, and keys of several parts, cannot be looked up. @param {string} client */
const link = (client) =>
  /^(unverified|global)$|^(?!account#)[\w:.-]+(#[0-9a-f]{8}|=)|,/.test(client)
    ? client
    : element("button", [client], { onclick: () => lookUp(client) });

/** @param {string} policy @param {string[]} tiers */
const title = (policy, tiers) => (tiers.length ? `${policy} · ${tiers.join(", ")}` : policy);

/** @param {string} id @param {string} ifEmpty @param {Client[]} clients */
function showClients(id, ifEmpty, clients) {
  const hasPolicy = clients.some(({ policy }) => policy);
  const rows = clients.map(({ client, policy, requests, is_estimate }) => [
    link(client),
    ...(hasPolicy ? [policy ?? ""] : []),
    (is_estimate ? "≈" : "") + figure(requests),
  ]);
  showTable(id, ifEmpty, ["Client", ...(hasPolicy ? ["Policy"] : []), "Requests"], rows);
}

/** @param {Policy} policy @param {string | undefined} svg */
function chart({ policy, tiers, allowed, refused, shadow_refused, tagged }, svg) {
  const counts = Object.entries({ admitted: allowed, refused, "would be refused": shadow_refused, tagged });
  const totals = counts
    .filter(([, count], index) => count || !index)
    .map(([name, count]) => `${figure(count)} ${name}`);
  const caption = element("figcaption", [element("b", [title(policy, tiers)]), ` ${totals.join(", ")}`]);
  const picture =
    svg &&
    element("img", [], {
      src: `data:image/svg+xml,${encodeURIComponent(svg)}`,
      alt: `Requests a second under ${policy}`,
    });
  return element("figure", picture ? [caption, picture] : [caption]);
}

/** @param {string} kind @param {Member} member */
const memberRow = (kind, { name, silent_seconds, has_same_file, table_percent, problems }) => [
  name,
  kind,
  `${duration(silent_seconds)} ago`,
  has_same_file ? "same" : element("b", ["differs"]),
  table_percent === null ? "–" : `${table_percent}%`,
  problems.join("\n") ||
    (kind === "limiter" && silent_seconds > 45 ? "gone, or cut off from the store" : "none"),
];

/** @param {{overview: Overview, charts: string[]}} answer */
function show({ overview, charts }) {
  const problems = overview.problems.map((problem) => element("p", [problem]));
  if (part("problems").textContent !== overview.problems.join(""))
    part("problems").replaceChildren(...problems);
  const noTraffic = element(
    "p",
    ["No traffic yet. Proxies report every few seconds once they serve requests."],
    { className: "empty" },
  );
  part("charts").replaceChildren(
    ...(charts.length ? overview.policies.map((policy, index) => chart(policy, charts[index])) : [noTraffic]),
  );
  showClients("refused", "Nobody was refused.", overview.refused);
  showClients("busiest", "No requests.", overview.busiest);
  showClients("shadow", "Nobody would have been refused.", overview.shadow_refused);
  showClients("tagged", "Nobody was tagged.", overview.tagged);
  const blocks = overview.blocks.map((block) => [
    link(block.client),
    block.policy,
    duration(block.blocked_seconds),
  ]);
  showTable("blocks", "Nobody is blocked.", ["Client", "Policy", "Ends in"], blocks);
  const quotas = overview.near_quota.map((quota) => [
    link(quota.client),
    quota.policy,
    `${amount(quota, quota.remaining)} of ${amount(quota, quota.limit)}`,
    duration(quota.reset_seconds),
  ]);
  showTable(
    "quotas",
    "No account has used four fifths of a quota.",
    ["Account", "Policy", "Left", "Resets in"],
    quotas,
  );
  const members = [
    ...overview.limiters.map((one) => memberRow("limiter", one)),
    ...overview.proxies.map((one) => memberRow("proxy", one)),
  ];
  showTable(
    "members",
    "Nothing has reported.",
    ["Name", "Kind", "Last heard", "Policy file", "Table", "Problems"],
    members,
  );
}

/** @param {string} path @param {string} [method] */
async function ask(path, method = "GET") {
  const headers = { authorization: `Bearer ${sessionStorage.getItem("token")}` };
  const answer = await fetch(`api/${path}`, { method, headers, signal: AbortSignal.timeout(PATIENCE_MS) });
  return { status: answer.status, body: await answer.json() };
}

/** @param {string} text @param {{isOpen: boolean, isConnected?: boolean}} state */
function showState(text, { isOpen, isConnected = true }) {
  if (part("state").textContent !== text) part("state").textContent = text;
  document.body.classList.toggle("disconnected", !isConnected);
  part("login").hidden = isOpen;
  part("board").hidden = part("lookup").hidden = !isOpen;
  if (!isOpen) part("token").focus();
}

async function refresh() {
  if (!sessionStorage.getItem("token")) return showState("Locked", { isOpen: false });
  const answer = await ask("dashboard").catch(() => null);
  if (answer?.status === 401) {
    sessionStorage.clear();
    return showState(`Locked: ${answer.body.error}`, { isOpen: false });
  }
  if (answer?.status === 200) {
    refreshedAt = new Date().toLocaleTimeString();
    show(answer.body);
    showState(answer.body.overview.problems.length ? "Live, with problems" : "Live. The store is healthy.", {
      isOpen: true,
    });
  } else {
    const age = refreshedAt ? ` What is shown is from ${refreshedAt}.` : "";
    showState(`Disconnected from the limiter, and trying again.${age}`, { isOpen: true, isConnected: false });
  }
  clearTimeout(timer);
  timer = setTimeout(refresh, REFRESH_MS);
}

/** @param {string} name @param {boolean} [isReset] */
async function lookUp(name, isReset = false) {
  const query = new URLSearchParams({ name });
  const answer = await (isReset ? ask(`reset?${query}`, "POST") : ask(`usage?${query}`)).catch(() => null);
  /** @type {Lookup | null} */
  const found = answer?.status === 200 ? answer.body : null;
  const facts = found && [
    found.account ?? found.address,
    found.tier,
    found.access !== "limited" && found.access,
    isReset && "reset",
    found.not_reset && `except ${found.not_reset.join(", ")}`,
  ];
  part("whose").textContent = facts ? facts.filter(Boolean).join(" · ") : "No result";
  const rows = (found?.limits ?? []).map((line) => [
    title(line.policy, line.tiers),
    line.routes.join(" ") || "all",
    line.limit === null
      ? "unlimited"
      : `${amount(line, line.limit)} ${line.window ? `per ${line.window}` : "at a time"}${line.burst ? `, burst ${amount(line, line.burst)}` : ""}`,
    amount(line, line.used),
    amount(line, line.remaining),
    duration(line.reset_seconds),
    [line.blocked_seconds && `blocked for ${duration(line.blocked_seconds)}`, line.note]
      .filter(Boolean)
      .join(", "),
  ]);
  const ifEmpty = found ? "No limit applies." : (answer?.body.error ?? "The limiter did not answer.");
  showTable("limits", ifEmpty, ["Policy", "Routes", "Limit", "Used", "Left", "Resets in", "Note"], rows);
  shownAccount = found?.account ? name : "";
  part("reset").hidden = !shownAccount;
  part("result").hidden = false;
  part("result").focus();
}

part("login").addEventListener("submit", (event) => {
  event.preventDefault();
  // What cannot go in a header is no token either.
  sessionStorage.setItem(
    "token",
    part("token")
      .value.trim()
      .replace(/[^!-~]/g, "?"),
  );
  part("token").value = "";
  refresh();
});
part("lookup").addEventListener("submit", (event) => {
  event.preventDefault();
  lookUp(part("name").value);
});
part("reset").addEventListener("click", () => {
  if (confirm(`Clear all usage and blocks of ${shownAccount}? This cannot be undone.`))
    lookUp(shownAccount, true);
});

// The page that `levee run` writes leads here with the token.
const handed = new URLSearchParams(location.hash.slice(1)).get("token");
if (handed) {
  sessionStorage.setItem("token", handed);
  history.replaceState(null, "", location.pathname);
}
refresh();
