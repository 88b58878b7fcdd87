//! Builds WebSocket frames for [`client_sends`](crate::Harness::client_sends) and
//! [`origin_sends`](crate::Harness::origin_sends).

/// The bit of a frame's first byte that ends a message.
pub const FIN: u8 = 0x80;
/// The bit that marks a compressed message.
pub const COMPRESSED: u8 = 0x40;
/// The opcode of a frame that carries a message on.
pub const CONTINUATION: u8 = 0;
/// The opcode that starts a text message.
pub const TEXT: u8 = 1;
/// The opcode that starts a binary message.
pub const BINARY: u8 = 2;
/// The opcode of a Close.
pub const CLOSE: u8 = 8;
/// The opcode of a Ping.
pub const PING: u8 = 9;

/// A client's whole binary message.
pub fn message(payload: impl AsRef<[u8]>) -> Vec<u8> {
    from_client(FIN | BINARY, payload)
}

/// A masked frame with this first byte, such as `FIN | PING`.
pub fn from_client(first_byte: u8, payload: impl AsRef<[u8]>) -> Vec<u8> {
    const MASK: [u8; 4] = [0x81, 0x82, 0x88, 0x7e];
    let mut frame = header(first_byte, payload.as_ref().len());
    frame[1] |= 0x80;
    frame.extend(MASK);
    frame.extend(payload.as_ref().iter().zip(MASK.iter().cycle()).map(|(byte, key)| byte ^ key));
    frame
}

/// The same with no mask, as an origin sends it.
pub fn from_origin(first_byte: u8, payload: impl AsRef<[u8]>) -> Vec<u8> {
    [&header(first_byte, payload.as_ref().len()), payload.as_ref()].concat()
}

fn header(first_byte: u8, length: usize) -> Vec<u8> {
    match length {
        0..=125 => vec![first_byte, length as u8],
        126..=0xffff => [&[first_byte, 126], &(length as u16).to_be_bytes()[..]].concat(),
        _ => [&[first_byte, 127], &(length as u64).to_be_bytes()[..]].concat(),
    }
}
