//! The ABI's encoding of a map: a count, the lengths of each name and value, then each of them
//! with a NUL after it.

use std::ops::Range;

/// Where each name and value lies in `bytes`. Stops at the first that does not fit.
pub fn decode(bytes: &[u8]) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
    let length = |word: &[u8; 4]| u32::from_le_bytes(*word) as usize;
    let (count, rest) =
        bytes.split_first_chunk().map_or((0, bytes), |(count, rest)| (length(count), rest));
    let mut next = count.saturating_mul(8).saturating_add(4);
    let mut take = move |word| {
        let range = next..next.checked_add(length(word)).filter(|&end| end < bytes.len())?;
        next = range.end + 1;
        Some(range)
    };
    let lengths = rest.as_chunks().0.as_chunks().0.iter().take(count);
    lengths.map_while(move |[name, value]| Some((take(name)?, take(value)?)))
}

pub fn encode(pairs: &[(&str, impl AsRef<str>)]) -> Vec<u8> {
    let texts = || pairs.iter().flat_map(|(name, value)| [*name, value.as_ref()]);
    let mut bytes = Vec::with_capacity(256);
    for length in [pairs.len()].into_iter().chain(texts().map(str::len)) {
        bytes.extend_from_slice(&(length as u32).to_le_bytes());
    }
    for text in texts() {
        bytes.extend_from_slice(text.as_bytes());
        bytes.push(0);
    }
    bytes
}
