// Reads a request's body, or echoes a WebSocket's messages. Under an empty policy file it runs bare.

import { withLevee } from "levee-workers";
import policy from "./levee.json";

const handler = {
  async fetch(/** @type {Request} */ request) {
    if (!request.headers.has("upgrade")) return new Response(String((await request.text()).length));
    const { 0: client, 1: server } = new WebSocketPair();
    server.accept();
    server.addEventListener("message", ({ data }) => server.send(data));
    return new Response(null, { status: 101, webSocket: client });
  },
};

export default Object.keys(policy).length > 0 ? withLevee({ policy }, handler) : handler;
