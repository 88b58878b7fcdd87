// Shows the module a request's headers as Envoy would.

import { clientAddress, withoutPort } from "./address.js";
import { splitUrl } from "./authority.js";
import type { Pairs } from "./pairs.js";

/** Standard headers in which one value often holds a comma and a space. */
const HAS_COMMAS =
  /^(accept|sec-|if-|(authorization|cache-control|content-type|date|referer|user-agent|via)$)/;
const BEFORE_COOKIE = /, (?=[^\s=;,"]+=)/;

export function requestHeaders(request: Request): Pairs {
  const { url, method, headers } = request;
  const [authority, path] = splitUrl(url);
  const pairs: Pairs = [
    [":method", method],
    [":authority", authority],
    [":path", path],
  ];
  headers.forEach((value, name) => {
    if (name === "x-forwarded-for") {
      // The module expects the entry that Envoy appends, and would otherwise drop a real one in its place.
      pairs.push([name, `${value},${withoutPort(clientAddress(request) ?? "unknown")}`]);
    } else if (value.includes(", ") && !HAS_COMMAS.test(name)) {
      // The runtime joins repeats for scripts. Left so, a key with a decoy after it would get a new counter.
      for (const part of value.split(name === "cookie" ? BEFORE_COOKIE : ", ")) pairs.push([name, part]);
    } else {
      pairs.push([name, value]);
    }
  });
  return pairs;
}
