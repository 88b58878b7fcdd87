//! Reads a list of targets, as editors, spreadsheets and published block lists save one.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use levee::wire::live::MAX_RULES;

const MAX_BYTES: u64 = 16 << 20;

/// The path `-` means standard input.
pub fn read(path: &Path) -> Result<Vec<String>> {
    let name = path.display();
    let source: Box<dyn Read> = if path == "-" {
        Box::new(std::io::stdin())
    } else {
        Box::new(std::fs::File::open(path).with_context(|| format!("cannot read {name}"))?)
    };
    let mut bytes = Vec::new();
    source
        .take(MAX_BYTES + 1)
        .read_to_end(&mut bytes)
        .with_context(|| format!("cannot read {name}"))?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "{name} is larger than the limit of 16 MiB");
    let Some(text) = decode(&bytes) else { bail!("{name} is not text in UTF-8 or UTF-16") };
    let targets: Vec<String> = text.split(['\n', '\r']).filter_map(target_in).collect();
    ensure!(!targets.is_empty(), "{name} names no target");
    ensure!(
        targets.len() <= MAX_RULES,
        "{name} has {} targets, and the limit on live rules is {MAX_RULES}; use the policy file's deny",
        targets.len()
    );
    Ok(targets)
}

/// Windows PowerShell's `>` writes UTF-16.
fn decode(bytes: &[u8]) -> Option<String> {
    let from_utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok()
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => from_utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => from_utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8(bytes.into()).ok(),
    }
}

/// A comment starts with `;`, or with a `#` that is not inside a word, as it is in `account#3fa9c1d2`.
fn target_in(line: &str) -> Option<String> {
    let line = line.trim_start_matches('\u{feff}').trim();
    let starts_comment = |&(at, character): &(usize, char)| {
        character == ';' || (character == '#' && (at == 0 || line[..at].ends_with([' ', '\t'])))
    };
    let end = line.char_indices().find(starts_comment).map_or(line.len(), |(at, _)| at);
    let target = line[..end].trim().trim_end_matches(',').trim_matches('"').trim();
    (!target.is_empty()).then(|| target.into())
}
