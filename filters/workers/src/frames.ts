// The runtime shows a script whole messages, and the module reads frames. So each message is shown as an
// empty frame, which is all that the module needs to count it.

/** A final, binary frame from a client, with no payload and a mask of zeros. */
const MESSAGE = [0x82, 0x80, 0, 0, 0, 0];
const CLOSE = 0x88;
const MASK_AT = 2;
const PAYLOAD_AT = 6;

export interface Close {
  code: number;
  reason: string;
}

export interface Verdict {
  admitted: number;
  /** It follows the admitted messages. */
  close?: Close;
}

export function framesFor(messages: number): Uint8Array {
  const frames = new Uint8Array(messages * MESSAGE.length);
  for (let at = 0; at < frames.length; at += MESSAGE.length) frames.set(MESSAGE, at);
  return frames;
}

/** Reads what the module lets through: the frames of the messages that it admits, and then perhaps a Close. */
export function readFrames(frames: Uint8Array): Verdict {
  let admitted = 0;
  while (frames[admitted * MESSAGE.length] === MESSAGE[0]) admitted += 1;
  const rest = frames.subarray(admitted * MESSAGE.length);
  if (rest[0] !== CLOSE) return { admitted };
  const payload = rest.slice(PAYLOAD_AT).map((byte, index) => byte ^ (rest[MASK_AT + (index % 4)] ?? 0));
  const code = new DataView(payload.buffer).getUint16(0);
  return { admitted, close: { code, reason: new TextDecoder().decode(payload.subarray(2)) } };
}
