// Signs in to a limiter that has no proxy, as an operator and as a viewer, and across a restart.

import assert from "node:assert/strict";
import { check, enter, inspect, page, parameters, press, shows, textOf, url } from "./tab.mjs";

const [token, viewerToken, laterToken] = parameters;

const changeButtons = () =>
  page.$$eval("button", (buttons) =>
    buttons
      .filter((button) => button.checkVisibility())
      .map((button) => button.textContent)
      .filter((label) => /Block|Unblock|Override|Reset|Remove/.test(label)),
  );

async function lookUp(name) {
  await page.focus("#name");
  await enter(name);
  await shows("whose", name);
}

await check(async () => {
  await page.goto(url);
  await enter("wrong");
  await shows("why-locked", "The token is not");
  await inspect("locked");
  await enter(token);
  await shows("health", "No proxy has reported yet");
  for (const id of ["tile-requests", "tile-denied", "clients", "user_agents", "blocks", "charts"]) {
    assert.match(await textOf(id), /not known/i, id);
  }
  await inspect("empty");

  await lookUp("acme");
  assert.deepEqual(await changeButtons(), ["Block", "Unblock", "Override", "Reset usage"]);
  await press("remedies", "Block acme");
  await shows("change-preview", "It is not known how many");
  await page.type("[name=limit]", "plenty");
  await shows("change-preview", /plenty|30\/1m/);
  await page.locator("[name=limit]").fill("30/1m");
  await press("change", "Block");
  await shows("change-outcome", "The throttle lasts until");
  await press("change", "Done");
  await press("lookup", "Close");

  await press("session", "Lock");
  assert.equal(await textOf("board"), "");
  await enter(viewerToken);
  await shows("operator", "(viewer)");
  await shows("rules", "acme");
  await inspect("viewer");
  await lookUp("acme");
  assert.deepEqual(await changeButtons(), []);

  await page.evaluate(() => Object.assign(window, { isSameDocument: true }));
  await page.goto(`${url}#token=${token}`);
  await shows("operator", "(operator)");
  console.log("ready for a restart");
  await shows("why-locked", "no longer accepts this token");
  await page.goto(`${url}#token=${laterToken}`);
  await shows("health", "listening only since");
  assert.deepEqual(await page.evaluate(() => [window.isSameDocument, location.hash]), [true, ""]);
});
