// Lays the page out, from the summary down to the audit log.

import { policyChart } from "./charts.js";
import { button, element } from "./dom.js";
import { fleetCard } from "./fleet.js";
import { clock } from "./format.js";
import { noneReported } from "./health.js";
import { auditCard, rulesCard } from "./records.js";
import { redraw, state } from "./state.js";
import { growthCard, healthCard, tiles } from "./summary.js";
import { clientsCard, penaltiesCard, quotasCard, SOURCES, sourceCard } from "./traffic.js";

/** @import { Child } from "./dom.js" */
/** @import { Page } from "./records.js" */
/** @typedef {{dashboard: Dashboard, rules: Page, audit: Page}} Snapshot */

/** @param {Snapshot | null} snapshot @param {import("./health.js").Verdict} verdict */
export function board(snapshot, verdict) {
  if (!snapshot) return [healthCard(verdict)];
  const { dashboard, rules, audit } = snapshot;
  const { overview } = dashboard;
  return [
    healthCard(verdict),
    tiles(snapshot),
    growthCard(overview),

    heading("Traffic", rankingSwitch(), note(periods(overview))),
    cards(
      "rankings",
      clientsCard(overview, state.ranking, "clients", "Clients"),
      ...SOURCES.map((source) => sourceCard(overview, source, state.ranking)),
    ),

    heading("Rules and limits in effect"),
    rulesCard(rules, dashboard.now),
    cards(
      "effects",
      penaltiesCard(overview),
      quotasCard(overview),
      overview.shadow_refused.length > 0 &&
        clientsCard(overview, "shadow_refused", "shadow", "Shadow policies would refuse"),
      overview.tagged.length > 0 && clientsCard(overview, "tagged", "tagged", "Tagged"),
    ),

    heading("Policies", note("Requests a second. Point at a chart, or use the arrow keys in it.")),
    charts(dashboard),
    dashboard.uncharted.length > 0 &&
      element("p", { id: "uncharted", class: "quiet" }, `No figures for ${dashboard.uncharted.join(", ")}.`),

    heading("Fleet and history"),
    fleetCard(overview),
    auditCard(audit),
  ];
}

/** @param {string} title @param {...Child} extras */
const heading = (title, ...extras) =>
  element("div", { class: "heading", "data-key": title }, element("h2", {}, title), ...extras);

/** @param {string} text */
const note = (text) => element("p", { class: "quiet" }, text);

/** @param {string} id @param {...Child} children */
const cards = (id, ...children) => element("div", { id, class: "cards" }, ...children);

/** @param {Overview} overview */
function periods({ counted_since, compared_with }) {
  const before = compared_with
    ? `and Before is the share at ${clock(compared_with)}`
    : "with nothing earlier to compare";
  return `Since ${clock(counted_since)}. Now is the share in the last 30 s, ${before}. ≈ marks estimates.`;
}

function rankingSwitch() {
  /** @param {string} label @param {typeof state.ranking} ranking */
  const choice = (label, ranking) => {
    const choose = () => {
      state.ranking = ranking;
      redraw();
    };
    return button(label, choose, { "aria-pressed": `${state.ranking === ranking}` });
  };
  return element(
    "div",
    { class: "switch", role: "group", "aria-label": "Rank by" },
    choice("Busiest", "busiest"),
    choice("Most refused", "refused"),
  );
}

/** @param {Dashboard} dashboard */
function charts(dashboard) {
  const { policies, known_since } = dashboard.overview;
  if (!policies.length) {
    return element("p", { id: "charts", class: "card empty" }, noneReported(dashboard.overview, "requests"));
  }
  // They are sorted by name, so that a chart stays in its place while it is read.
  const sorted = [...policies.entries()].sort(([, one], [, other]) =>
    `${one.policy} ${one.tiers}`.localeCompare(`${other.policy} ${other.tiers}`),
  );
  const figures = sorted.map(([index, policy]) => policyChart(policy, dashboard.charts[index], known_since));
  return element("div", { id: "charts" }, ...figures);
}
