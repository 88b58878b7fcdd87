// Sends messages from Chromium until its socket closes, and prints what came back. levee/websockets.rs runs the servers.

import puppeteer from "puppeteer-core";

const [executablePath, ...urls] = process.argv.slice(2);
const args = ["--disable-gpu", "--no-proxy-server", ...(process.getuid() === 0 ? ["--no-sandbox"] : [])];
const browser = await puppeteer.launch({ executablePath, args });

function talk(url) {
  const socket = new WebSocket(url);
  const answers = [];
  // Chromium sends a large message in fragments, and random text stays large when it is compressed.
  const large = Array.from({ length: 40_000 }, () => Math.random().toString(36)).join("");
  socket.onopen = () => socket.send(large);
  socket.onmessage = ({ data }) => {
    answers.push(data === large ? "large" : data);
    if (answers.length === 1) for (let sent = 0; sent < 5; sent++) socket.send("hello");
  };
  return new Promise((resolve) => {
    socket.onclose = ({ code, reason }) => resolve(`${answers.join(" ")}: ${code} ${reason}`);
  });
}

try {
  const page = await browser.newPage();
  for (const url of urls) console.log(await page.evaluate(talk, url));
} finally {
  await browser.close();
}
