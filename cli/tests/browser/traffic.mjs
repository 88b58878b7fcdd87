// Reads real traffic and acts on it, mostly by keyboard. Then a proxy goes, and then the limiter.

import assert from "node:assert/strict";
import { createServer } from "node:http";
import {
  browser,
  check,
  enter,
  focused,
  inspect,
  page,
  parameters,
  press,
  refreshed,
  shows,
  tabTo,
  textOf,
  until,
  url,
} from "./tab.mjs";

const [token] = parameters;

async function readsTheListsAndCharts() {
  await shows("blocks", "127.0.0.66");
  await shows("blocks", "127.0.0.99");
  await shows("clients", "≈");
  await shows("networks", "127.0.2.0/24");
  await shows("paths", "/api/search");
  await shows("shadow", "127.0.0.77");
  await shows("tagged", "127.0.0.99");
  await shows("quotas", "initech");
  await shows("charts", "search · free");
  await shows("health", "Levee is healthy");
  await inspect("healthy");
  await press("board", "Most refused");
  await shows("clients", /hobbyist ?search/);
  await shows("user_agents", "python-requests");

  await tabTo("Requests a second under login");
  const reading = () => page.evaluate(() => document.activeElement.ariaValueText);
  // The charts lag behind the lists, and a bar stays picked, so the first one may be from before the traffic.
  await until(reading, async () => {
    await page.keyboard.press("End");
    return /[1-9][\d.]*\/s refused/.test(await reading());
  });
  await shows("charts", /[1-9][\d.]*\/s refused/);
  const latest = await reading();
  await page.keyboard.press("Home");
  assert.notEqual(await reading(), latest);
  await page.hover("[aria-label='Requests a second under flood']");
  await page.waitForSelector("[data-key=flood] .tip");
}

async function looksUpAnAccountAndResetsIt() {
  await page.focus("#quotas");
  await tabTo("initech");
  await refreshed();
  await page.keyboard.press("Enter");
  await shows("limits", "150 per month");
  assert.deepEqual([await textOf("whose"), await textOf("kind")], ["initech", "Account in the tier pro."]);
  await inspect("lookup");

  await tabTo("Override initech");
  await page.keyboard.press("Enter");
  await shows("change-title", "Override initech");
  await page.select("[name=policy]", "quota");
  await inspect("override");
  await page.focus("[name=reason]");
  await enter("a launch");
  await shows("change-outcome", "The override lasts until");
  await page.keyboard.press("Enter");
  await shows("limits", "300 per month");
  await shows("own-rules", "a launch");

  await tabTo("Reset usage of initech");
  await page.keyboard.press("Enter");
  await enter("a refund");
  await shows("change-outcome", "The usage is cleared.");
  await page.keyboard.press("Enter");
  await shows("quotas", "None reported");
  await shows("audit", "a refund");
  const before = await textOf("limits");
  await refreshed();
  assert.notEqual(await textOf("limits"), before, "the panel should follow the account's traffic");
  await page.keyboard.press("Escape");
  await page.waitForSelector("#lookup", { hidden: true });
}

async function unblocksAnAddress() {
  await page.focus("#name");
  await enter("127.0.0.99");
  await shows("standing", "Blocked by a penalty under login");
  assert.equal(await textOf("whose"), "127.0.0.99");
  await press("remedies", "Unblock 127.0.0.99");
  await enter("our own office");
  await shows("change-outcome", "Proxies end its penalties");
  await press("change", "Done");
  await press("lookup", "Close");
  assert.equal(await focused(), "name");
  await shows("audit", "our own office");
}

async function isClosedToOtherSites() {
  const otherSite = createServer((_, response) => response.end("<p>")).listen(0, "127.0.0.1");
  const other = await browser.newPage();
  await other.goto(`http://127.0.0.1:${otherSite.address().port}`);
  const outcomes = await other.evaluate(async (url) => {
    await fetch(`${url}api/reset?name=acme`, { method: "POST", mode: "no-cors", credentials: "include" });
    const reads = ["api/top", "metrics"].map((path) => fetch(url + path, { credentials: "include" }));
    return (await Promise.allSettled(reads)).map(({ status }) => status);
  }, url);
  assert.deepEqual(outcomes, ["rejected", "rejected"]);
  await other.close();
  otherSite.close();
}

await check(async () => {
  await page.goto(`${url}#token=${token}`);
  await shows("blocks", "None reported since");
  await shows("tile-proxies", "2 idle");
  await inspect("idle");
  console.log("ready for traffic");
  await readsTheListsAndCharts();
  console.log("has read the lists");
  await looksUpAnAccountAndResetsIt();
  await unblocksAnAddress();
  await isClosedToOtherSites();

  console.log("ready to lose a proxy");
  await shows("tile-proxies", "1 gone");
  await shows("state", "Needs attention");
  await inspect("proxy-gone");

  console.log("ready to lose the limiter");
  await shows("state", "Disconnected");
  await shows("health", "may no longer be true");
  await shows("clients", "127.0.0.66");
  assert.equal(await page.$("main [aria-label^=Block]:enabled"), null);
  await inspect("limiter-away");
});
