// The load for `make soak`, for k6. It writes how many answers of each kind each scenario had.

import http from "k6/http";
import { Counter } from "k6/metrics";

const RATES = { spray: 250, invented: 50, flood: 100, leased: 100, strict: 20, capped: 10 };
const OUTCOMES = { 200: "admitted", 429: "refused", 503: "closed" };
const names = Object.keys(RATES);
const counters = Object.fromEntries(
  names.flatMap((name) =>
    [...Object.values(OUTCOMES), "other"].map((outcome) => [
      `${name}_${outcome}`,
      new Counter(`${name}_${outcome}`),
    ]),
  ),
);
const scenario = (name) => ({
  executor: "constant-arrival-rate",
  rate: RATES[name],
  duration: __ENV.DURATION,
  preAllocatedVUs: 5 + RATES[name] / 5,
  env: { NAME: name },
});

export const options = {
  discardResponseBodies: true,
  systemTags: [],
  scenarios: Object.fromEntries(names.map((name) => [name, scenario(name)])),
};

const octet = () => Math.floor(Math.random() * 256);

export default function () {
  const name = __ENV.NAME;
  const headers = {
    "x-forwarded-for": name === "flood" ? "203.0.113.7" : `32.${octet()}.${octet()}.${octet()}`,
  };
  if (name !== "spray" && name !== "flood")
    headers["x-api-key"] = name === "invented" ? `${Math.random()}` : __ENV.KEY;
  const { status } = http.get(`http://${__ENV.PROXY}/${name}`, { headers, timeout: "10s" });
  counters[`${name}_${OUTCOMES[status] ?? "other"}`].add(1);
}

export function handleSummary({ metrics }) {
  const counts = Object.keys(counters).map((name) => [name, metrics[name]?.values.count ?? 0]);
  return {
    [__ENV.SUMMARY]: JSON.stringify({
      ...Object.fromEntries(counts),
      slowest: metrics.http_req_duration.values.max,
    }),
  };
}
