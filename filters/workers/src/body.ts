/** Gives a response with the same body, and a promise for when that is sent, fails or loses its client. */
export function followBody(
  response: Response,
  body: ReadableStream,
  client: AbortSignal,
  isFetched: boolean,
): [Response, Promise<void>] {
  // The length is lost. Only the runtime knows it: Content-Length may be left over from before an edit,
  // even in an answer that comes straight from a service binding.
  // The native stream takes far less CPU, but hangs on a body from another like it, such as HTMLRewriter's.
  // Only a body that fetch made is sure to be none of those.
  const { readable, writable } = isFetched ? new IdentityTransformStream() : new TransformStream();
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
