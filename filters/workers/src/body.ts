/** Gives a response with the same body, and a promise for when that is sent, fails or loses its client. */
export function followBody(
  response: Response,
  body: ReadableStream,
  client: AbortSignal,
): [Response, Promise<void>] {
  // A body that the runtime decodes on the way through no longer has the length that was declared.
  const length = response.headers.has("content-encoding") ? null : response.headers.get("content-length");
  const { readable, writable } = /^\d+$/.test(length ?? "")
    ? new FixedLengthStream(Number(length))
    : new IdentityTransformStream();
  const followed = new Response(readable, response);
  const ended = new Promise<void>((resolve) => {
    // The client learns of a failure from the body itself.
    body.pipeTo(writable).then(resolve, () => resolve());
    // The pipe notices a lost client only when it next writes, which for an idle source is never.
    if (client.aborted) resolve();
    else client.addEventListener("abort", () => resolve());
  });
  return [followed, ended];
}
