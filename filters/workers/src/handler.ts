// Checks and copies the object that holds a Worker's handlers.

export type Handler<Env> = ExportedHandler<Env> & { fetch: ExportedHandlerFetchHandler<Env> };

/** Without this the Worker would start, and then fail every request. */
export function checkHandler(handler: { fetch?: unknown } | undefined): void {
  if (typeof handler?.fetch === "function") return;
  throw new TypeError(
    "levee: withLevee needs an object with a fetch method. A class, such as a WorkerEntrypoint, is not one",
  );
}

/** A spread alone would lose the methods of a class. They are bound, since a copy has no private fields. */
export function copyHandler<Env>(handler: Handler<Env>): Handler<Env> {
  const members = new Map<string, unknown>();
  for (let owner = handler; owner && owner !== Object.prototype; owner = Object.getPrototypeOf(owner)) {
    for (const [name, { value }] of Object.entries(Object.getOwnPropertyDescriptors(owner))) {
      if (name !== "constructor" && !members.has(name)) members.set(name, value);
    }
  }
  const methods = [...members].flatMap(([name, value]) =>
    typeof value === "function" ? [[name, value.bind(handler)]] : [],
  );
  return { ...handler, ...Object.fromEntries(methods) };
}
