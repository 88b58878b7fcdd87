/** The reserved block 240.0.0.0/4, from which Cloudflare's Pseudo IPv4 takes its stand-ins for IPv6 clients. */
const PSEUDO_IPV4 = /^2(4\d|5[0-5])\./;

/** The client's address as the platform vouches for it, with a port only on bare workerd. */
export function clientAddress(request: Request): string | undefined {
  const cf: Record<string, unknown> | undefined = request.cf;
  if (typeof cf?.clientIp === "string") return cf.clientIp;
  // Only Cloudflare overwrites the header. Anywhere else, as on a Unix socket, a client could have written it.
  if (typeof cf?.colo !== "string") return undefined;
  const address = request.headers.get("cf-connecting-ip") ?? undefined;
  // Each IPv6 address has its own stand-in, which would give one /64 any number of counters.
  const isStandIn = address !== undefined && PSEUDO_IPV4.test(address);
  return isStandIn ? (request.headers.get("cf-connecting-ipv6") ?? address) : address;
}

export function withoutPort(address: string): string {
  return /^\[(.*)\]:\d+$/.exec(address)?.[1] ?? /^([^:]*):\d+$/.exec(address)?.[1] ?? address;
}
