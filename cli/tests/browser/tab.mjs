// Opens the dashboard or the usage page in Chromium for the scripts beside this file. levee/dashboard.rs runs the
// servers, and follows what a script prints.

import assert from "node:assert/strict";
import puppeteer from "puppeteer-core";

const [executablePath, pictures, dashboardUrl, ...rest] = process.argv.slice(2);
export const url = dashboardUrl;
export const parameters = rest;

const DESKTOP = { width: 1280, height: 900 };
const PHONE = { width: 390, height: 844 };

const args = ["--disable-gpu", "--no-proxy-server", ...(process.getuid() === 0 ? ["--no-sandbox"] : [])];
export const browser = await puppeteer.launch({ executablePath, args, defaultViewport: DESKTOP });
export const page = await browser.newPage();
page.setDefaultTimeout(50_000);

/** What the page may load. A script that opens further sites adds them. */
export const ownUrls = ["data:", url];

const faults = [];
page.on("pageerror", (error) => faults.push(error.message));
page.on("console", (message) => message.text().includes("Content Security") && faults.push(message.text()));
page.on("request", (request) => {
  if (!ownUrls.some((own) => request.url().startsWith(own))) faults.push(request.url());
});
page.on("dialog", () => faults.push("a script ran"));

/** Runs the steps, and fails if the page threw, broke its security policy or called another site. */
export async function check(steps) {
  try {
    await steps();
    assert.deepEqual(faults, []);
  } finally {
    await browser.close();
  }
}

/** An element's text with plain spaces, or "" if there is no such element. */
export const textOf = (id) =>
  page.evaluate((id) => document.getElementById(id)?.textContent.replaceAll("\u00a0", " ") ?? "", id);

export async function until(describe, holds) {
  const deadline = Date.now() + 50_000;
  while (!(await holds())) {
    if (Date.now() > deadline) assert.fail(await describe());
    await new Promise((resolve) => setTimeout(resolve, 100));
  }
}

/** `wanted` is a text or a regular expression. */
export const shows = (id, wanted) =>
  until(
    async () => `#${id} never showed ${wanted}, but: ${await textOf(id)}`,
    async () => (wanted.test ? wanted.test(await textOf(id)) : (await textOf(id)).includes(wanted)),
  );

export async function enter(text) {
  await page.keyboard.type(text);
  await page.keyboard.press("Enter");
}

export const focused = () =>
  page.evaluate(() => {
    const { id, ariaLabel, textContent } = document.activeElement;
    return id || ariaLabel || textContent;
  });

export async function tabTo(target) {
  for (let presses = 0; (await focused()) !== target; presses++) {
    assert(presses < 300, `Tab never reached ${target}`);
    await page.keyboard.press("Tab");
  }
}

/** Clicks the button with this name, within the element with this id. */
export const press = (id, name) => page.locator(`#${id} ::-p-aria([name="${name}"][role="button"])`).click();

/** Waits until the page has drawn a response that was asked for after this call. */
export async function refreshed() {
  for (let times = 0; times < 2; times++)
    await page.waitForRequest((request) => request.url().includes("whoami"));
}

/**
 * Checks the layout on a desktop and on a phone, and saves a screenshot of each.
 * With ALL_SCREENSHOTS set it saves both in both colour schemes.
 */
export async function inspect(name) {
  await page.evaluate(() => scrollTo(0, 0));
  const fullPage = !(await page.$("dialog[open]"));
  for (const [device, viewport, usual] of [
    ["phone", PHONE, "dark"],
    ["desktop", DESKTOP, "light"],
  ]) {
    await page.setViewport(viewport);
    assert.deepEqual(await page.evaluate(layoutFaults), [], `${name} on a ${device}`);
    for (const value of process.env.ALL_SCREENSHOTS ? ["dark", "light"] : [usual]) {
      await page.emulateMediaFeatures([{ name: "prefers-color-scheme", value }]);
      await page.screenshot({ path: `${pictures}/${name}-${device}-${value}.png`, fullPage });
    }
  }
}

/** Runs in the page. Lists what overflows sideways, and the numbers and addresses that are split over lines. */
function layoutFaults() {
  const boxes = [...document.querySelectorAll("html, dialog[open], .card")];
  const faults = boxes
    .filter((box) => box.scrollWidth > box.clientWidth)
    .map((box) => `${box.id || box.tagName} overflows`);
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    if (!/^≈?[\d.,:/a-f%]+$/.test(texts.currentNode.data)) continue;
    const range = new Range();
    range.selectNode(texts.currentNode);
    const lines = new Set([...range.getClientRects()].map(({ top }) => top));
    if (lines.size > 1) faults.push(`${texts.currentNode.data} is split`);
  }
  return faults;
}
