// Bare workerd pastes the Host header into a request's URL unchecked, so a client can make the
// handler's `new URL()` find another host or path there than the module does.

const PLAIN = /^([\w.~-]+|\[[\da-f:.]+\])(?::\d*)?$/i;

/** Splits without normalising, since the module has to see a path as it was sent. */
export function splitUrl(url: string): [authority: string, path: string] {
  const hostAt = url.indexOf("//") + 2;
  const pathAt = url.indexOf("/", hostAt);
  return pathAt < 0 ? [url.slice(hostAt), "/"] : [url.slice(hostAt, pathAt), url.slice(pathAt)];
}

export function hasPlainAuthority({ url, headers }: Request): boolean {
  // A slash in the header moves the rest of it into the URL's path. The two need not be equal: another
  // Worker may have passed the headers on under a new URL.
  const header = headers.get("host");
  if (header !== null && !PLAIN.test(header)) return false;
  const host = PLAIN.exec(splitUrl(url)[0])?.[1];
  try {
    // The parser rewrites some plain hosts too, such as 127.1.
    return host?.toLowerCase() === new URL(url).hostname;
  } catch {
    return false;
  }
}
