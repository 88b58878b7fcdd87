// Says in words how Levee is doing, and how far the figures can be trusted.

import { sentence } from "./api.js";
import { clock, count } from "./format.js";

/**
 * @typedef {object} Verdict
 * @property {"info" | "good" | "warning" | "bad"} tone
 * @property {string} label A word or two, for the banner and the tab.
 * @property {string} headline
 * @property {string[]} details
 */

/** For this long after the limiter starts, the page says that its memory is short. */
const NEW_FOR_MS = 15 * 60_000;

export const NO_PROXY = "Not known, as no proxy is reporting.";

/** @param {Overview} overview */
export const runningProxies = (overview) =>
  overview.proxies.filter(({ state }) => state === "serving" || state === "idle");

/** Whether anything has told the limiter about traffic, or would have if there were any. @param {Overview} overview */
export const isInformed = (overview) => runningProxies(overview).length > 0 || overview.requests > 0;

/** @param {Verdict["tone"]} tone @param {string} label @param {string} headline @param {(string | false | undefined)[]} details @returns {Verdict} */
const verdict = (tone, label, headline, ...details) => ({
  tone,
  label,
  headline,
  details: details.flatMap((detail) => detail || []),
});

/** @param {Dashboard | undefined} dashboard @param {string | null} failure */
export function health(dashboard, failure) {
  if (failure) {
    const age = dashboard && `Everything below is from ${clock(dashboard.now)}, and may no longer be true.`;
    return verdict(
      "bad",
      "Disconnected",
      "The limiter cannot be reached",
      `${failure} The page keeps trying.`,
      age,
    );
  }
  if (!dashboard) return verdict("info", "Connecting", "Asking the limiter…");

  const { overview, now } = dashboard;
  const { proxies, known_since } = overview;
  const running = runningProxies(overview);
  const problems = [...new Set([...overview.problems, ...proxies.flatMap((proxy) => proxy.problems)])].map(
    sentence,
  );
  const memory =
    now - known_since < NEW_FOR_MS && `The limiter has been listening only since ${clock(known_since)}.`;

  if (!running.length && proxies.some((proxy) => proxy.state === "gone")) {
    const blindness = "Whatever traffic there is now does not show here.";
    return verdict("bad", "No proxy", "No proxy is reporting", ...problems, blindness);
  }
  if (problems.length) {
    const headline = `${count(problems.length, "problem needs", "problems need")} attention`;
    return verdict("warning", "Needs attention", headline, ...problems, memory);
  }
  if (running.length) {
    const status = `${count(running.length, "proxy is", "proxies are")} reporting, on the limiter's policy file.`;
    return verdict("good", "Healthy", "Levee is healthy", memory ? `${status} ${memory}` : status);
  }
  if (proxies.length) {
    const doubt = "The proxies that reported earlier are silent. They may be idle, or gone.";
    return verdict("info", "Quiet", "No proxy is reporting", doubt, memory);
  }
  if (isInformed(overview)) {
    const scope =
      "No proxy reports, so the figures cover only the requests that the limiter was asked about.";
    return verdict("good", "Healthy", "The limiter is healthy", scope, memory);
  }
  const hint = 'A proxy reports if its policy file uses the limiter, for which "central": {} is enough.';
  return verdict("info", "Waiting", "No proxy has reported yet", hint, memory);
}

/**
 * What an empty list says. It speaks of reports, because the limiter knows nothing else.
 * @param {Overview} overview @param {string} things
 */
export const noneReported = (overview, things) =>
  isInformed(overview) ? `No ${things} reported since ${clock(overview.counted_since)}.` : NO_PROXY;
