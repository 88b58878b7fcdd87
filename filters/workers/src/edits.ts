// Applies the module's header changes. The runtime's headers are read-only, so any change needs a copy.

import type { Edit } from "./stream.js";
import type { Upload } from "./upload.js";

export function editRequest<Incoming extends Request>(
  request: Incoming,
  edits: Edit[],
  upload?: Upload,
): Incoming {
  // Scripts see repeats of this header joined, but fetch sends them on apart. Writing the joined value
  // back shows the origin the one that was counted.
  const authorization = request.headers.get("authorization");
  if (authorization?.includes(", ")) edits.push(["authorization", authorization]);
  if (edits.length === 0 && !upload) return request;
  const headers = new Headers(request.headers);
  apply(edits, headers);
  const body = upload?.release(headers.get("content-length"));
  return new Request(request, body ? { headers, body } : { headers }) as Incoming;
}

export function editResponse(response: Response, edits: Edit[]): Response {
  if (edits.length === 0) return response;
  const copy = new Response(response.body, response);
  apply(edits, copy.headers);
  return copy;
}

function apply(edits: Edit[], headers: Headers): void {
  for (const [name, value] of edits) {
    if (value === null) headers.delete(name);
    else headers.set(name, value);
  }
}
