// Takes one request through the module, to the handler and back.

import { followBody } from "./body.js";
import type { Driver } from "./driver.js";
import { editRequest, editResponse } from "./edits.js";
import type { Invocation } from "./invocation.js";
import { toResponse } from "./reply.js";
import { type Excess, Stream } from "./stream.js";

/** No client reads it. It is the status that logs use for one that has left. */
const CLIENT_LEFT = 499;

export interface Exchange<Incoming extends Request> {
  request: Incoming;
  invocation: Invocation;
  holdsSlots: boolean;
  forward(request: Incoming): Response | Promise<Response>;
  onExcess(excess: Excess): void;
}

export async function exchange<Incoming extends Request>(
  driver: Driver,
  { request, invocation, holdsSlots, forward, onExcess }: Exchange<Incoming>,
): Promise<Response> {
  const stream = new Stream(request);
  const id = driver.guest.open(stream);
  const end = () => {
    driver.guest.close(id);
    invocation.wake();
    driver.attend(invocation);
  };
  let bodySent: Promise<void> | undefined;
  try {
    driver.attend(invocation);
    const isPending = () => stream.verdict === "pending";
    if (isPending() || holdsSlots) request.signal.addEventListener("abort", end);
    if (isPending()) {
      stream.onVerdict = () => invocation.wake();
      await driver.hold(id, invocation, isPending);
    }
    const { verdict, excess } = stream;
    if (verdict === "pending" || (stream.onVerdict && request.signal.aborted)) {
      return new Response(null, { status: CLIENT_LEFT });
    }
    if (excess) void report(excess, onExcess);

    const mayHoldSlot = holdsSlots && verdict === "forward";
    // Not under waitUntil: if the invocation dies, so must the sign that it lives.
    if (mayHoldSlot) void driver.hold(id, invocation, () => true);
    const answer =
      verdict === "forward"
        ? await forward(editRequest(request, stream.requestEdits))
        : toResponse(verdict, request);
    driver.guest.respond(id, answer);
    let response = editResponse(answer, stream.responseEdits);
    // The runtime never reads the body of an answer to HEAD, and a WebSocket has none.
    // A locked body is left for the runtime to refuse, since a pipe from it would never end.
    if (mayHoldSlot && response.body && !response.body.locked && request.method !== "HEAD") {
      // A response that a script made has no URL.
      [response, bodySent] = followBody(response, response.body, request.signal, answer.url !== "");
    }
    return response;
  } finally {
    if (bodySent) {
      driver.attend(invocation);
      invocation.extend(bodySent.then(end));
    } else {
      end();
    }
  }
}

/** A fault in the Worker's logging must not change an answer. The callback may be async. */
async function report(excess: Excess, onExcess: (excess: Excess) => unknown): Promise<void> {
  try {
    await onExcess(excess);
  } catch (fault) {
    console.error("levee: onExcess failed:", fault);
  }
}
