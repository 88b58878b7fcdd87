// Shows the module a response with its body, as that passes to the client.

import { Chunks } from "./chunks.js";
import { editResponse } from "./edits.js";
import type { Passage } from "./passage.js";

const GZIP_FIRST_BYTE = 0x1f;
/** Brotli has no signature, but its first bytes hold binary lengths. */
const TEXT_SAMPLE = 8;
const PLAIN_TEXT = /^[\t\n\r -~]*$/;

/** Gives the response for the client, and a promise for when its body is sent, fails or loses its client. */
export async function watchBody(
  answer: Response,
  body: ReadableStream,
  client: AbortSignal,
  passage: Passage,
): Promise<[Response, Promise<void>]> {
  const chunks = new Chunks(body);
  let onEnd = () => {};
  const ended = new Promise<void>((resolve) => {
    onEnd = resolve;
  });
  // The runtime notices a lost client only when it next writes, and the model would work on until then.
  const leave = () => {
    chunks.cancel();
    onEnd();
  };
  if (client.aborted) leave();
  else client.addEventListener("abort", leave);

  const relayed = chunks.relay([], (chunk) => passage.showResponseChunk(chunk), onEnd);
  const response = new Response(relayed, answer);
  if (await isDecoded(answer.headers.get("content-encoding"), chunks)) {
    // With this header the runtime would compress the body again, and hold chunks back to do so.
    response.headers.delete("content-encoding");
    response.headers.delete("content-length");
  }
  return [editResponse(response, passage.showResponse(response, false)), ended];
}

/**
 * Whether the bytes are no longer in the encoding that the header names. The runtime undoes gzip and
 * Brotli for scripts, unless the handler has asked to do that itself. Only the bytes tell which it was.
 */
async function isDecoded(encoding: string | null, chunks: Chunks): Promise<boolean> {
  if (encoding !== "gzip" && encoding !== "br") return false;
  // The client learns of a failure from the body itself.
  const start = await chunks.peek().catch(() => undefined);
  if (!start) return false;
  if (encoding === "gzip") return start[0] !== GZIP_FIRST_BYTE;
  return PLAIN_TEXT.test(String.fromCharCode(...start.subarray(0, TEXT_SAMPLE)));
}
