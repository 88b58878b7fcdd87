//! Logs, read once and kept in order of time.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::json_lines;
use super::record::Record;
use super::sorter::Sorter;

const MAX_LINE_BYTES: usize = 1 << 20;
const SKIPPED_LINES_SHOWN: u64 = 5;

#[derive(Default)]
pub struct Traffic {
    records: Sorter,
    pub requests: u64,
    pub skipped: u64,
}

/// A line of one of the logs. These sort in the order of the input.
#[derive(Clone, Copy, Debug)]
pub struct Place(pub u64);

impl Place {
    const LINE_BITS: u32 = 40;

    pub fn log(self) -> usize {
        (self.0 >> Place::LINE_BITS) as usize
    }

    pub fn line(self) -> u64 {
        self.0 & ((1 << Place::LINE_BITS) - 1)
    }
}

impl Traffic {
    /// `-` is standard input. Unreadable lines are counted, and the first few are reported.
    pub fn read(logs: &[PathBuf]) -> Result<Traffic> {
        let mut traffic = Traffic::default();
        for (index, path) in (0..).zip(logs) {
            let first = Place(index << Place::LINE_BITS);
            traffic
                .read_log(path, first)
                .with_context(|| format!("cannot read {}", path.display()))?;
        }
        if traffic.requests == 0 {
            bail!("there are no requests to replay; the input is empty");
        }
        Ok(traffic)
    }

    pub fn for_each(&mut self, mut visit: impl FnMut(Place, Record) -> Result<()>) -> Result<()> {
        self.records.for_each(|(_, place), bytes| visit(Place(place), postcard::from_bytes(bytes)?))
    }

    fn read_log(&mut self, path: &Path, mut place: Place) -> Result<()> {
        let source: Box<dyn Read> =
            if path == "-" { Box::new(std::io::stdin()) } else { Box::new(File::open(path)?) };
        let mut reader = BufReader::with_capacity(256 << 10, source);
        let before = (self.requests, self.skipped);
        let mut bytes = Vec::new();
        while (&mut reader).take(MAX_LINE_BYTES as u64 + 1).read_until(b'\n', &mut bytes)? > 0 {
            place.0 += 1;
            let text = String::from_utf8_lossy(&bytes);
            let text = text.trim_start_matches('\u{feff}').trim();
            if bytes.len() > MAX_LINE_BYTES && !bytes.ends_with(b"\n") {
                reader.skip_until(b'\n')?;
                self.skip(path, place, "longer than the limit of 1 MiB");
            } else if !text.is_empty() {
                match json_lines::parse(text) {
                    Ok(record) => self.add(place, &record)?,
                    Err(why) => self.skip(path, place, &why),
                }
            }
            bytes.clear();
        }
        if self.requests == before.0 && self.skipped > before.1 {
            bail!(
                r#"no line is readable; each should be UTF-8 JSON like {{"time": "2027-01-01T12:00:00Z", "ip": "203.0.113.7"}}"#
            );
        }
        Ok(())
    }

    fn add(&mut self, place: Place, record: &Record) -> Result<()> {
        self.requests += 1;
        let key = (record.time.as_micros() as u64, place.0);
        self.records.push(key, |out| Ok(postcard::to_io(record, out).map(drop)?))
    }

    fn skip(&mut self, path: &Path, place: Place, why: &str) {
        self.skipped += 1;
        if self.skipped <= SKIPPED_LINES_SHOWN {
            eprintln!("{}:{}: skipped: {why}", path.display(), place.line());
        }
    }
}
