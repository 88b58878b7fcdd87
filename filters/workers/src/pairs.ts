// The ABI's encoding of a map: a count, the length of each name and value, then each with a NUL after it.

export type Pairs = [name: string, value: string][];

const encoder = new TextEncoder();
const decoder = new TextDecoder();

export function encodePairs(pairs: Pairs): Uint8Array {
  let joined = "";
  for (const [name, value] of pairs) joined += `${name}\0${value}\0`;
  const texts = encoder.encode(joined);
  const isAscii = texts.length === joined.length;
  const bytes = new Uint8Array(4 + 8 * pairs.length + texts.length);
  const view = new DataView(bytes.buffer);
  view.setUint32(0, pairs.length, true);
  let at = 4;
  for (const pair of pairs) {
    for (const text of pair) {
      view.setUint32(at, isAscii ? text.length : encoder.encode(text).length, true);
      at += 4;
    }
  }
  bytes.set(texts, at);
  return bytes;
}

export function decodePairs(bytes: Uint8Array): Pairs {
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
  const count = view.getUint32(0, true);
  let at = 4 + 8 * count;
  const take = (lengthAt: number) => {
    const start = at;
    at += view.getUint32(lengthAt, true) + 1;
    return decoder.decode(bytes.subarray(start, at - 1));
  };
  return Array.from({ length: count }, (_, index) => [take(4 + 8 * index), take(8 + 8 * index)]);
}
