// Uses the dashboard in Chromium, by keyboard. levee/dashboard.rs runs the servers, and follows what this prints.

import assert from "node:assert/strict";
import { createServer } from "node:http";
import puppeteer from "puppeteer-core";

const [executablePath, url, token, pictures] = process.argv.slice(2);
const args = ["--disable-gpu", "--no-proxy-server", ...(process.getuid() === 0 ? ["--no-sandbox"] : [])];
const browser = await puppeteer.launch({
  executablePath,
  args,
  defaultViewport: { width: 1280, height: 900 },
});
const page = await browser.newPage();
page.setDefaultTimeout(50_000);

const faults = [];
page.on("pageerror", (error) => faults.push(error.message));
page.on("console", (message) => message.text().includes("Content Security") && faults.push(message.text()));
page.on(
  "request",
  (request) => /^data:/.test(request.url()) || request.url().startsWith(url) || faults.push(request.url()),
);
page.on("dialog", (dialog) => (dialog.type() === "confirm" ? dialog.accept() : faults.push("a script ran")));

const shows = (id, text) =>
  page
    .waitForFunction(
      (id, text) => document.getElementById(id).textContent.includes(text),
      { polling: 100 },
      id,
      text,
    )
    .catch(() => assert.fail(`#${id} never showed ${text}`));
const enter = async (text) => {
  await page.keyboard.type(text);
  await page.keyboard.press("Enter");
};
const focused = () => page.evaluate(() => document.activeElement.id || document.activeElement.textContent);
const tabTo = async (target) => {
  for (let presses = 0; (await focused()) !== target; presses++) {
    assert(presses < 200, `Tab never reached ${target}`);
    await page.keyboard.press("Tab");
  }
};
const picture = (name) => page.screenshot({ path: `${pictures}/${name}.png`, fullPage: true });

try {
  await page.goto(url);
  await enter("wrong");
  await shows("state", "not the limiter's");
  await enter(token);
  await shows("charts", "No traffic yet");
  await shows("blocks", "Nobody is blocked");
  await picture("empty");
  console.log("ready for traffic");

  await shows("blocks", "127.0.0.66");
  await shows("blocks", "127.0.0.99");
  await shows("refused", "hobbyist");
  await shows("busiest", "≈");
  await shows("shadow", "127.0.0.77");
  await shows("tagged", "127.0.0.99");
  await shows("quotas", "initech");
  await shows("charts", "search · free");
  await shows("members", "proxy");
  await page.waitForFunction(() => [...document.images].every((image) => image.naturalWidth > 0));
  await picture("live");

  await tabTo("initech");
  const answers = () => page.waitForResponse((response) => response.url().endsWith("dashboard"));
  await answers().then(answers);
  await page.keyboard.press("Enter");
  await shows("whose", "initech · pro");
  await shows("limits", "150 per month");
  await tabTo("reset");
  await page.keyboard.press("Enter");
  await shows("whose", "reset");
  await shows("quotas", "No account");
  await page.focus("#name");
  await enter("127.0.0.99");
  await shows("limits", "blocked for");
  await picture("lookup");

  const markup = "<img src=x onerror=alert(1)>";
  const overview = await page.evaluate(() =>
    fetch("api/top", { headers: { authorization: `Bearer ${sessionStorage.token}` } }).then((answer) =>
      answer.text(),
    ),
  );
  await page.setRequestInterception(true);
  const forge = (request) =>
    request.url().endsWith("dashboard")
      ? request.respond({
          body: `{"charts": [""], "overview": ${overview.replace(/"(client|policy|name|tier)":"/g, `$&${markup}`)}}`,
        })
      : request.continue();
  page.on("request", forge);
  await Promise.all(["charts", "refused", "blocks", "members"].map((id) => shows(id, markup)));
  page.off("request", forge);
  await page.setRequestInterception(false);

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

  console.log("ready for an outage");
  await shows("state", "Disconnected");
  await shows("refused", "127.0.0.66");
  await picture("disconnected");
  assert.deepEqual(faults, []);
} finally {
  await browser.close();
}
