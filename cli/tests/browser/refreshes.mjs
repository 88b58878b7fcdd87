// Feeds the page long, hostile lists that change places at every refresh, which real traffic cannot be
// relied on to do.

import assert from "node:assert/strict";
import { check, focused, inspect, page, parameters, press, refreshed, shows, textOf, url } from "./tab.mjs";

const [token] = parameters;
const MARKUP = "<img src=x onerror=alert(1)>";
const NAMES = [
  "Acme, Inc.",
  MARKUP,
  "2001:db8:1234:5678::/64",
  "203.113.113.213",
  "x".repeat(200),
  "198.51.100.7",
];
const CLIENTS = 30;
const POLICIES = 14;

const headers = { authorization: `Bearer ${token}` };
const real = await (await fetch(`${url}api/dashboard`, { headers })).json();
let turn = 0;
let isStill = false;

function forgedDashboard(limit) {
  if (!isStill) turn++;
  const first = turn % 2 ? NAMES : NAMES.toReversed();
  const others = Array.from({ length: CLIENTS - NAMES.length }, (_, index) => `192.0.2.${index}`);
  const row = (name) => ({
    ...{ name, client: name, policy: MARKUP, rule_target: { targets: [name] } },
    ...{ requests: 123_456_000 + turn, is_estimate: true, is_exact: false, share: 0.12, share_before: 0.1 },
  });
  const rows = [...first, ...others].slice(0, limit).map(row);
  const outcomes = (value) => ({ allowed: value, refused: value, shadow_refused: value, tagged: value });
  const policies = Array.from({ length: POLICIES }, (_, index) => ({
    policy: `${MARKUP}${index}`,
    tiers: [],
    ...outcomes(1e9),
  }));
  const proxy = {
    name: MARKUP,
    state: "serving",
    silent_seconds: 1,
    has_same_file: false,
    table_percent: 3,
    problems: [MARKUP],
    adaptive: [{ policy: MARKUP, limit: 9, is_overloaded: true }],
  };
  const overview = {
    ...real.overview,
    ...{ policies, busiest: rows, user_agents: { busiest: rows, refused: [] }, proxies: [proxy] },
    near_quota: [{ ...row("acme"), limit: 20, remaining: 0.0125, is_money: true, reset_seconds: 60 }],
    totals: { busiest: CLIENTS },
  };
  const charts = policies.map(() => ({ start: real.now, step: 6000, ...outcomes([1e6, 2e6, 0]) }));
  return JSON.stringify({ ...real, overview, charts });
}

const rowsShown = () => page.$$eval("#clients tbody tr", (rows) => rows.length);

await check(async () => {
  await page.setRequestInterception(true);
  page.on("request", (request) => {
    const { pathname, searchParams } = new URL(request.url());
    if (pathname === "/api/dashboard")
      request.respond({ body: forgedDashboard(Number(searchParams.get("limit"))) });
    else request.continue();
  });
  await page.goto(`${url}#token=${token}`);
  for (const id of ["health", "clients", "user_agents", "charts", "members"]) await shows(id, MARKUP);
  assert.equal(await page.$("img"), null);
  assert.equal((await page.$$("#charts .plot")).length, POLICIES);
  assert.doesNotMatch(await textOf("health"), /healthy/);
  await shows("quotas", "0.0125 of 20.00");
  await inspect("hostile");

  // Focus and a selection both outlast their rows changing places.
  await page.focus("#clients [aria-label='Unblock Acme, Inc.']");
  await page.$eval("#user_agents [data-key='198.51.100.7'] bdi", (name) =>
    getSelection().selectAllChildren(name),
  );
  await refreshed();
  await refreshed();
  assert.equal(await focused(), "Unblock Acme, Inc.");
  assert.equal(await page.evaluate(() => `${getSelection()}`), "198.51.100.7");
  await page.$eval("#clients td.number", (cell) => getSelection().selectAllChildren(cell));
  const selected = await page.evaluate(() => `${getSelection()}`);
  await refreshed();
  assert.equal(await page.evaluate(() => `${getSelection()}`), selected);

  // A click that spans a refresh lands on the row where it began. Until it begins, the rows must not
  // move from under the pointer.
  isStill = true;
  await refreshed();
  await page.hover("#clients [data-key^='Acme, Inc.'] .link");
  await page.mouse.down();
  isStill = false;
  await page.waitForResponse((response) => response.url().includes("api/dashboard"));
  await new Promise((resolve) => setTimeout(resolve, 500));
  await page.mouse.up();
  await shows("whose", "Acme, Inc.");
  await press("lookup", "Close");

  await shows("clients", `6 of ${CLIENTS}`);
  await press("clients", "Show more");
  await shows("clients", `24 of ${CLIENTS}`);
  await press("clients", "Show more");
  await shows("clients", `All ${CLIENTS}`);
  assert.equal(await rowsShown(), CLIENTS);
});
