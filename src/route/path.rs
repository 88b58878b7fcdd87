//! Reduces the many spellings of a path to one.

use percent_encoding::percent_decode;

use crate::prelude::*;

/// Writes `path` to `out` decoded once and in lower case, with dot segments resolved and without
/// `;params`, repeated slashes or a final slash. The root comes out empty.
///
/// A backslash counts as a slash, because some servers and URL parsers take it for one.
pub fn clean(path: &[u8], out: &mut Vec<u8>) {
    out.clear();
    let decoded: alloc::borrow::Cow<[u8]> = percent_decode(path).into();
    for segment in decoded.split(|byte| b"/\\".contains(byte)) {
        match segment.split(|&byte| byte == b';').next().unwrap_or_default() {
            b"" | b"." => {}
            b".." => out.truncate(out.iter().rposition(|&byte| byte == b'/').unwrap_or(0)),
            name => {
                out.push(b'/');
                out.extend_from_slice(name);
            }
        }
    }
    out.make_ascii_lowercase();
}

/// The parts between slashes. The root has none.
pub fn segments(path: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    let relative = path.strip_prefix(b"/").unwrap_or(path);
    relative.split(|&byte| byte == b'/').skip(usize::from(relative.is_empty()))
}
