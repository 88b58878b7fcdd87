// Takes one request through the module, to the handler and back.

import { followBody } from "./body.js";
import { watchBody } from "./download.js";
import type { Driver } from "./driver.js";
import { editRequest, editResponse } from "./edits.js";
import type { Invocation } from "./invocation.js";
import { Passage } from "./passage.js";
import { toResponse } from "./reply.js";
import { SocketRelay } from "./socket.js";
import { type Excess, Stream } from "./stream.js";
import { Upload } from "./upload.js";

/** No client reads it. It is the status that logs use for one that has left. */
const CLIENT_LEFT = 499;

export interface Exchange<Incoming extends Request> {
  request: Incoming;
  invocation: Invocation;
  forward(request: Incoming): Response | Promise<Response>;
  onExcess(excess: Excess): void;
}

export async function exchange<Incoming extends Request>(
  driver: Driver,
  { request, invocation, forward, onExcess }: Exchange<Incoming>,
): Promise<Response> {
  const stream = new Stream(request);
  const passage = new Passage(driver, invocation, stream, onExcess);
  const end = () => passage.end();
  let bodySent: Promise<void> | undefined;
  try {
    const hasWaited = stream.verdict === "pending";
    if (hasWaited) request.signal.addEventListener("abort", end);
    let upload = hasWaited ? await awaitVerdict(request, stream, passage) : undefined;
    const { verdict } = stream;
    if (verdict === "pending" || (hasWaited && request.signal.aborted)) {
      return new Response(null, { status: CLIENT_LEFT });
    }
    if (stream.excess) void passage.reportExcess();
    if (verdict !== "forward") {
      const reply = toResponse(verdict, request);
      return editResponse(reply, passage.showResponse(reply, true));
    }

    const { watchesBodies, holdsPermit, countsMessages } = passage.interest;
    let relay: SocketRelay | undefined;
    if (watchesBodies || holdsPermit || countsMessages) {
      request.signal.addEventListener("abort", end);
      // Not under waitUntil: if the invocation dies, so must the sign that it lives.
      void passage.hold(
        () => true,
        () => relay?.advance(),
      );
    }
    if (watchesBodies && request.body) upload ??= new Upload(request, passage);
    const answer = await forward(editRequest(request, stream.requestEdits, upload));

    if (countsMessages && answer.webSocket) {
      const edits = passage.showResponse(answer, false);
      relay = new SocketRelay(answer.webSocket, passage);
      bodySent = relay.ended;
      return editResponse(
        new Response(null, { status: 101, headers: answer.headers, webSocket: relay.outer }),
        edits,
      );
    }
    // The runtime never reads the body of an answer to HEAD, and a WebSocket has none.
    // A locked body is left for the runtime to refuse, since a pipe from it would never end.
    const hasBody =
      (watchesBodies || holdsPermit) && request.method !== "HEAD" && answer.body?.locked === false;
    let response: Response;
    if (hasBody && watchesBodies) {
      [response, bodySent] = await watchBody(answer, answer.body, request.signal, passage);
      return response;
    }
    response = editResponse(answer, passage.showResponse(answer, !hasBody));
    if (hasBody && response.body) {
      // A response that a script made has no URL.
      [response, bodySent] = followBody(response, response.body, request.signal, answer.url !== "");
    }
    return response;
  } finally {
    if (bodySent) passage.endAfter(bodySent);
    else end();
  }
}

/**
 * Waits until the request is decided or its client has left. Gives its body if that had to be read,
 * which the module asks for only after the policies that need just the headers have admitted it.
 */
async function awaitVerdict(request: Request, stream: Stream, passage: Passage): Promise<Upload | undefined> {
  const isPending = () => stream.verdict === "pending";
  const needsBody = () => stream.hasBody && passage.interest.awaitsBody;
  await passage.hold(() => isPending() && !needsBody());
  if (!needsBody()) return undefined;
  const upload = new Upload(request, passage);
  upload.show().catch(() => isPending() && passage.end());
  await passage.hold(isPending);
  return upload;
}
