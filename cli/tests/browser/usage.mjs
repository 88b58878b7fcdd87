// Uses the customers' page as levee/usage_page.rs serves it: with a key in each place, and without the limiter.

import assert from "node:assert/strict";
import { check, enter, inspect, ownUrls, page, parameters, shows, textOf, until, url } from "./tab.mjs";

const [key, ...otherSites] = parameters;
ownUrls.push(...otherSites);

const requested = [];
page.on("request", (request) => requested.push(request.url()));

async function submit(text) {
  await page.$eval("#key", (field) => field.form.reset());
  await page.focus("#key");
  await enter(text);
}

await check(async () => {
  for (const site of otherSites) {
    await page.goto(site);
    await submit(key);
    await shows("statement", "0 used, 9 left");
  }
  console.log("has used every place for a key");

  const first = await page.goto(url);
  assert.match(first.headers()["content-security-policy"], /frame-ancestors 'none'/);
  await shows("message", "Enter your API key");
  await inspect("usage-empty");
  await submit("wrong");
  await shows("message", "This key is not valid");
  await inspect("usage-wrong-key");

  await submit(` ${key} `);
  await shows("statement", "Overage: 2 of 5");
  const bars = await page.$$eval("progress", (all) =>
    all.map((bar) => `${bar.ariaLabel} ${bar.value}/${bar.max}`),
  );
  assert.deepEqual(bars, ["quota 10/10", "quota overage 2/5", "search 4/5", "exports 2/2", "reports 3/9"]);
  const text = await textOf("statement");
  assert.match(text, /Period: 1 \w+ \d{4}, 00:00 UTC to 1 \w+ \d{4}, 00:00 UTC/);
  assert(text.includes("Plan: <i>pro</i>") && text.includes("/search/<b>"), text);
  await inspect("usage-statement");

  const kept = await page.evaluate(() => [
    localStorage.length,
    sessionStorage.length,
    document.cookie,
    location.href,
  ]);
  assert.deepEqual(kept, [0, 0, "", url]);
  assert(!requested.some((address) => address.includes("s3cret")), requested.join(" "));

  console.log("ready to lose the limiter");
  await until(
    () => "the limiter never went away",
    () => page.evaluate(async () => (await fetch("/")).status === 503),
  );
  await page.keyboard.press("Enter");
  await shows("message", "cannot be read just now");
  assert.equal(await textOf("statement"), "");
  await inspect("usage-lost");
  assert.equal((await page.reload()).status(), 503);
  await shows("message", "Try again in a moment");
  await inspect("usage-away");
});
