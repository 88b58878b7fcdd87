//! The target for the scanner of WebSocket frames. An input's first byte is the size of its chunks.

use levee::request::body::frames::{FrameKind, FrameScanner, Sender};

/// The same frames are found at the same places, whole or in chunks.
pub fn run(bytes: &[u8]) {
    let Some((size, bytes)) = bytes.split_first() else { return };
    for sender in [Sender::Client, Sender::Origin] {
        let whole = scan(sender, bytes, bytes.len().max(1));
        assert_eq!(scan(sender, bytes, usize::from(*size).max(1)), whole);
    }
}

fn scan(sender: Sender, bytes: &[u8], size: usize) -> (Vec<(FrameKind, usize)>, FrameScanner) {
    let (mut scanner, mut found, mut end) = (FrameScanner::new(sender), Vec::new(), 0);
    for mut chunk in bytes.chunks(size) {
        end += chunk.len();
        if !scanner.skip(chunk.len()) {
            while let Some(frame) = scanner.next(&mut chunk) {
                found.push((frame.kind, end - chunk.len() - frame.bytes_read));
            }
        }
    }
    (found, scanner)
}
