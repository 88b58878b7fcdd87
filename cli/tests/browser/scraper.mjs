// Works an incident: finds a scraper that has one user agent and many addresses, and blocks it.

import assert from "node:assert/strict";
import { get } from "node:http";
import {
  check,
  enter,
  inspect,
  page,
  parameters,
  press,
  refreshed,
  shows,
  textOf,
  until,
  url,
} from "./tab.mjs";

const [token, scraper, ...proxies] = parameters;

/** The status that each proxy gives this user agent, from an address that has sent nothing else. */
function statuses(userAgent) {
  const options = { localAddress: "127.2.0.1", agent: false, headers: { "user-agent": userAgent } };
  const ask = (proxy) =>
    new Promise((resolve, reject) => {
      get(`http://${proxy}/products/1`, options, (response) => resolve(response.resume().statusCode)).on(
        "error",
        reject,
      );
    });
  return Promise.all(proxies.map(ask));
}

/** A live rule is promised to reach every proxy within five seconds. */
const ruleHasSpread = () => new Promise((resolve) => setTimeout(resolve, 5000));

async function isGuardedAgainstBlockingEveryone() {
  await press("user_agents", `Block ${scraper}`);
  await page.locator("[name=when]").fill("header:user-agent=*");
  await shows("change-preview", "needs a second confirmation");
  await press("change", "Block");
  await shows("change-outcome", "Nothing was changed, because");
  await inspect("guard");
  await press("change", "Block");
  await refreshed();
  assert.match(await textOf("rules"), /No live rules/);

  await page.click("#force");
  await press("change", "Block");
  await shows("change-outcome", "The block lasts until");
  await press("change", "Done");
  await shows("rules", "user-agent=*");
}

await check(async () => {
  await page.goto(`${url}#token=${token}`);
  await until(
    () => "no share ever had an earlier one to compare with",
    () => page.$("#user_agents [data-label=Before]"),
  );
  console.log("ready for the scraper");

  await shows("grown", scraper);
  await inspect("attack");
  assert.deepEqual(await statuses(scraper), [200, 200], "no limit should catch it");
  await press("grown", `Block ${scraper}`);
  await shows("change-preview", /would have matched (about )?[1-9][\d,]* of/);
  await inspect("dialog");
  await page.focus("[name=reason]");
  await enter("scraping prices");
  await shows("change-outcome", "The block lasts until");
  await press("change", "Done");
  console.log("has blocked the scraper");

  await ruleHasSpread();
  assert.deepEqual(await statuses(scraper), [403, 403]);
  assert.deepEqual(await statuses("Mozilla/5.0"), [200, 200]);
  await shows("tile-denied", /Denied[1-9]/);
  await shows("rules", "scraping prices");
  await shows("audit", "scraping prices");
  await press("board", "Most refused");
  await shows("user_agents", scraper);
  await inspect("blocked");

  await page.locator("#rules [aria-label^=Remove]").click();
  await enter("it has asked for a key");
  await shows("change-outcome", "The rule is removed");
  await press("change", "Done");
  await ruleHasSpread();
  assert.deepEqual(await statuses(scraper), [200, 200]);
  console.log("has removed the rule");
  await isGuardedAgainstBlockingEveryone();
});
