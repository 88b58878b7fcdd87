// The part of proxy-wasm 0.2.1 that the module imports. None of it does I/O: wishes are only noted.

import type { Answer, Call } from "./limiter.js";
import type { Memory } from "./memory.js";
import { decodePairs, encodePairs } from "./pairs.js";
import type { SharedData } from "./shared-data.js";
import type { Stream } from "./stream.js";

const OK = 0;
const NOT_FOUND = 1;
const BAD_ARGUMENT = 2;
const CAS_MISMATCH = 8;
const UNIMPLEMENTED = 12;

const REQUEST_HEADERS = 0;
const RESPONSE_HEADERS = 2;
const CALL_RESPONSE_HEADERS = 6;

const REQUEST_BODY = 0;
const RESPONSE_BODY = 1;
const CALL_RESPONSE_BODY = 4;
const PLUGIN_CONFIGURATION = 7;

const ERROR_LEVEL = 4;

/** The module's only variable. The token is not one, since the host adds that to each call. */
const VARIABLE = new TextEncoder().encode("LEVEE_HOLDS_HEADERS=always\0");

/** What stays the same from one instance to the next. */
export interface Setting {
  policy: Uint8Array;
  properties: Map<string, string>;
  shared: SharedData;
  fillRandom(bytes: Uint8Array): void;
  log(line: string, isError: boolean): void;
}

/** The instance that the imports act on. */
export interface Instance {
  readonly memory: Memory;
  readonly streams: Map<number, Stream>;
  /** The context that calls act on. */
  context: number;
  /** Set only while the module looks at it. */
  readonly answer: Answer | undefined;
  setTickPeriod(period: number): void;
  post(call: Omit<Call, "token">): number;
}

type Imports = Record<string, Record<string, (...values: number[]) => number>>;

export function importsFor(instance: Instance, setting: Setting): Imports {
  const stream = () => instance.streams.get(instance.context);
  const text = (at: number, length: number) => instance.memory.text(at, length);
  const give = (value: Uint8Array | string | null | undefined, at: number, lengthAt: number) => {
    if (value === undefined || value === null) return NOT_FOUND;
    instance.memory.give(value, at, lengthAt);
    return OK;
  };
  const edit = (map: number, name: string, value: string | null) => {
    if (map === REQUEST_HEADERS) stream()?.requestEdits.push([name, value]);
    else if (map === RESPONSE_HEADERS) stream()?.responseEdits.push([name, value]);
    else return BAD_ARGUMENT;
    return OK;
  };
  const header = (map: number, name: string) => {
    if (map === REQUEST_HEADERS) return stream()?.headers.find(([other]) => other === name)?.[1];
    if (map === CALL_RESPONSE_HEADERS) return name === ":status" ? instance.answer?.status.toString() : null;
    const response = map === RESPONSE_HEADERS ? stream()?.response : undefined;
    return name === ":status" ? response?.status.toString() : response?.headers.get(name);
  };
  const buffer = (kind: number) => {
    if (kind === REQUEST_BODY || kind === RESPONSE_BODY) return stream()?.chunk;
    if (kind === CALL_RESPONSE_BODY) return instance.answer?.body;
    return kind === PLUGIN_CONFIGURATION ? setting.policy : undefined;
  };

  return {
    env: {
      proxy_log(level, at, length) {
        setting.log(text(at, length), level >= ERROR_LEVEL);
        return OK;
      },
      proxy_get_current_time_nanoseconds(at) {
        instance.memory.setU64(at, BigInt(Date.now()) * 1_000_000n);
        return OK;
      },
      proxy_set_tick_period_milliseconds(period) {
        instance.setTickPeriod(period >>> 0);
        return OK;
      },
      proxy_get_buffer_bytes: (kind, start, most, at, lengthAt) =>
        give(buffer(kind)?.subarray(start, start + (most >>> 0)), at, lengthAt),
      // The module only ever replaces the whole of the piece that it is shown.
      proxy_set_buffer_bytes(_kind, start, replaced, at, length) {
        const current = stream();
        if (start !== 0 || current?.chunk?.length !== replaced) return BAD_ARGUMENT;
        current.chunk = instance.memory.copy(at, length);
        return OK;
      },
      proxy_get_property(pathAt, pathLength, at, lengthAt) {
        const path = instance.memory.key(pathAt, pathLength);
        return give(
          path === "source\0address" ? stream()?.address : setting.properties.get(path),
          at,
          lengthAt,
        );
      },
      proxy_set_property(pathAt, pathLength, at, length) {
        const [current, field] = [stream(), text(pathAt, pathLength).replace("levee.", "")];
        if (current) current.excess = { ...current.excess, [field]: text(at, length) };
        return current ? OK : NOT_FOUND;
      },
      proxy_get_header_map_pairs(map, at, lengthAt) {
        const pairs = map === REQUEST_HEADERS ? stream()?.headers : undefined;
        return give(pairs && encodePairs(pairs), at, lengthAt);
      },
      proxy_get_header_map_value: (map, nameAt, nameLength, at, lengthAt) =>
        give(header(map, text(nameAt, nameLength)), at, lengthAt),
      proxy_replace_header_map_value: (map, nameAt, nameLength, at, length) =>
        edit(map, text(nameAt, nameLength), text(at, length)),
      proxy_remove_header_map_value: (map, nameAt, nameLength) => edit(map, text(nameAt, nameLength), null),
      proxy_get_shared_data(keyAt, keyLength, at, lengthAt, versionAt) {
        const entry = setting.shared.get(instance.memory.key(keyAt, keyLength));
        if (entry) instance.memory.setU32(versionAt, entry.version);
        return give(entry?.value, at, lengthAt);
      },
      proxy_set_shared_data(keyAt, keyLength, at, length, version) {
        const [key, value] = [instance.memory.key(keyAt, keyLength), instance.memory.copy(at, length)];
        return setting.shared.swap(key, value, version >>> 0) ? OK : CAS_MISMATCH;
      },
      proxy_set_effective_context(context) {
        instance.context = context;
        stream()?.onNews?.();
        return stream() ? OK : BAD_ARGUMENT;
      },
      proxy_continue_stream() {
        const current = stream();
        if (!current) return BAD_ARGUMENT;
        current.isPaused = false;
        current.decide("forward");
        return OK;
      },
      proxy_close_stream() {
        const current = stream();
        if (!current) return BAD_ARGUMENT;
        current.isReset = true;
        return OK;
      },
      proxy_send_local_response(status, _details, _size, bodyAt, bodyLength, at, length, grpcStatus) {
        const headers = decodePairs(instance.memory.view(at, length));
        stream()?.decide({ status, headers, body: instance.memory.copy(bodyAt, bodyLength), grpcStatus });
        return OK;
      },
      proxy_http_call(_cluster, _size, at, length, bodyAt, bodyLength, _trailers, _count, timeout, tokenAt) {
        const headers = decodePairs(instance.memory.view(at, length));
        const token = instance.post({ headers, body: instance.memory.copy(bodyAt, bodyLength), timeout });
        instance.memory.setU32(tokenAt, token);
        return OK;
      },
      // An isolate has nowhere to keep metrics, and never replaces its root context.
      proxy_define_metric: () => UNIMPLEMENTED,
      proxy_increment_metric: () => UNIMPLEMENTED,
      proxy_record_metric: () => UNIMPLEMENTED,
      proxy_done: () => UNIMPLEMENTED,
    },
    wasi_snapshot_preview1: {
      random_get(at, length) {
        setting.fillRandom(instance.memory.view(at, length));
        return OK;
      },
      environ_sizes_get(countAt, lengthAt) {
        instance.memory.setU32(countAt, 1);
        instance.memory.setU32(lengthAt, VARIABLE.length);
        return OK;
      },
      environ_get(startsAt, at) {
        instance.memory.setU32(startsAt, at);
        instance.memory.view(at, VARIABLE.length).set(VARIABLE);
        return OK;
      },
    },
  };
}
