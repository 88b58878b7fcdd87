// One chart of requests a second for each policy. The pointer or the arrow keys pick a bar to read.

import { element, show } from "./dom.js";
import { clock, duration, figure, policyTitle, rate } from "./format.js";

/** From the bottom up. */
const LAYERS = /** @type {const} */ ([
  ["allowed", "admitted"],
  ["tagged", "tagged"],
  ["shadow_refused", "would be refused"],
  ["refused", "refused"],
]);
const HEIGHT = 100;

/** The start time of the bar that is being read in each chart. @type {Map<string, number>} */
const picked = new Map();

/** @param {PolicyRow} policy @param {Chart} chart @param {number} knownSince */
export function policyChart(policy, chart, knownSince) {
  const title = policyTitle(policy.policy, policy.tiers);
  return element(
    "figure",
    { class: "card", "data-key": title },
    ...contents(title, policy, chart, knownSince),
  );
}

/** @param {string} title @param {PolicyRow} policy @param {Chart} chart @param {number} knownSince @returns {Element[]} */
function contents(title, policy, chart, knownSince) {
  const length = chart.allowed.length;
  const startOf = (/** @type {number} */ bar) => chart.start + bar * chart.step;
  const unknownBars = Math.min(length, Math.max(0, Math.floor((knownSince - chart.start) / chart.step)));
  const pickedBar = ((picked.get(title) ?? Number.NaN) - chart.start) / chart.step;
  const isPicked = pickedBar >= 0 && pickedBar < length;
  const bar = isPicked ? pickedBar : length - 1;

  /** @param {Event} event @param {number | null} wanted */
  const pick = (event, wanted) => {
    if (wanted === null) picked.delete(title);
    else picked.set(title, startOf(Math.max(0, Math.min(length - 1, wanted))));
    const frame = /** @type {Element} */ (event.currentTarget).closest("figure");
    if (frame) show(frame, ...contents(title, policy, chart, knownSince));
  };
  const point = (/** @type {PointerEvent} */ event) => {
    const { left, width } = /** @type {Element} */ (event.currentTarget).getBoundingClientRect();
    pick(event, Math.floor(((event.clientX - left) / width) * length));
  };
  const press = (/** @type {KeyboardEvent} */ event) => {
    const wanted = { ArrowLeft: bar - 1, ArrowRight: bar + 1, Home: 0, End: length - 1 }[event.key];
    if (wanted === undefined) return;
    event.preventDefault();
    pick(event, wanted);
  };

  const layers = LAYERS.filter(
    ([layer]) => layer === "allowed" || policy[layer] || chart[layer].some(Boolean),
  );
  const rates = layers.map(([layer]) => chart[layer].map((requests) => (requests * 1000) / chart.step));
  const tops = rates.map((_, index) =>
    chart.allowed.map((_, at) => rates.slice(0, index + 1).reduce((sum, layer) => sum + layer[at], 0)),
  );
  const ceiling = roundUp(Math.max(1, ...tops.flat()));
  const areas = layers.map(([layer], index) =>
    element("path", { class: layer, "data-key": layer, d: outline(tops[index], ceiling) }),
  );
  const readings =
    bar < unknownBars
      ? [["unknown", "not known"]]
      : layers.map(([layer, words], index) => [layer, `${rate(rates[index][bar])}/s ${words}`]);
  const totals = layers.map(([layer, words]) => [layer, `${figure(policy[layer])} ${words}`]);

  const plot = element(
    "div",
    {
      class: "plot",
      tabindex: 0,
      role: "slider",
      "aria-label": `Requests a second under ${title}`,
      "aria-valuemin": 0,
      "aria-valuemax": length - 1,
      "aria-valuenow": bar,
      "aria-valuetext": `${clock(startOf(bar))}: ${readings.map(([, text]) => text).join(", ")}`,
      onpointerdown: point,
      onpointermove: point,
      onpointerleave: (event) => event.pointerType === "mouse" && pick(event, null),
      onfocus: (event) => pick(event, bar),
      onblur: (event) => pick(event, null),
      onkeydown: press,
    },
    element(
      "svg",
      { viewBox: `0 0 ${length} ${HEIGHT}`, preserveAspectRatio: "none" },
      element("rect", { class: "unknown", width: unknownBars, height: HEIGHT }),
      element("path", { class: "grid", d: `M0 0H${length}M0 ${HEIGHT / 2}H${length}` }),
      ...areas.reverse(),
      isPicked &&
        element("rect", { class: "cursor", "data-key": "cursor", x: bar, width: 1, height: HEIGHT }),
    ),
    element("span", { class: "scale" }, `${rate(ceiling)}/s`),
    unknownBars > length / 4 && element("span", { class: "gap", "data-key": "gap" }, "not known"),
    isPicked &&
      element(
        "div",
        { class: `tip ${bar < length / 2 ? "right" : "left"}` },
        element("b", {}, clock(startOf(bar))),
        ...readings.map(legendEntry),
      ),
  );
  return [
    element("figcaption", {}, title),
    element("p", { class: "legend" }, ...totals.map(legendEntry)),
    plot,
    element(
      "p",
      { class: "axis" },
      element("span", {}, clock(chart.start)),
      element("span", {}, duration((length * chart.step) / 1000)),
      element("span", {}, clock(startOf(length))),
    ),
  ];
}

/** @param {string[]} entry */
const legendEntry = ([layer, text]) => element("span", { class: `key ${layer}` }, text);

/** The path around a row of bars. @param {number[]} heights @param {number} ceiling */
function outline(heights, ceiling) {
  const steps = heights.map((height) => `V${(HEIGHT * (1 - height / ceiling)).toFixed(1)}h1`);
  return `M0 ${HEIGHT}${steps.join("")}V${HEIGHT}z`;
}

/** The next round number, for the top of a scale. @param {number} number */
function roundUp(number) {
  const power = 10 ** Math.floor(Math.log10(number));
  return power * ([1, 2, 3, 4, 6, 8].find((factor) => factor * power >= number) ?? 10);
}
