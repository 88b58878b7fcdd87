//! Sorts any number of records in fixed memory, by spilling sorted runs to unnamed files.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::ops::Range;

use anyhow::{Context, Result};

const RUN_BYTES: usize = 32 << 20;
const BUFFER_BYTES: usize = 64 << 10;

pub type Key = (u64, u64);

pub struct Sorter {
    run_bytes: usize,
    bytes: Vec<u8>,
    index: Vec<(Key, Range<usize>)>,
    runs: Vec<File>,
}

impl Default for Sorter {
    fn default() -> Sorter {
        Sorter { run_bytes: RUN_BYTES, bytes: Vec::new(), index: Vec::new(), runs: Vec::new() }
    }
}

impl Sorter {
    /// Adds the record that `write` appends.
    pub fn push(&mut self, key: Key, write: impl FnOnce(&mut Vec<u8>) -> Result<()>) -> Result<()> {
        let start = self.bytes.len();
        write(&mut self.bytes)?;
        self.index.push((key, start..self.bytes.len()));
        if self.bytes.len() + size_of_val(&*self.index) >= self.run_bytes {
            self.spill()?;
        }
        Ok(())
    }

    /// Visits every record in the order of its key. May be called again.
    pub fn for_each(&mut self, mut visit: impl FnMut(Key, &[u8]) -> Result<()>) -> Result<()> {
        if self.runs.is_empty() {
            self.index.sort_by_key(|(key, _)| *key);
            return self
                .index
                .iter()
                .try_for_each(|(key, place)| visit(*key, &self.bytes[place.clone()]));
        }
        if !self.index.is_empty() {
            self.spill()?;
            (self.bytes, self.index) = Default::default();
        }
        let mut runs = Vec::new();
        let mut heads = BinaryHeap::new();
        for mut file in &self.runs {
            file.rewind()?;
            let mut run =
                Run { reader: BufReader::with_capacity(BUFFER_BYTES, file), record: Vec::new() };
            heads.extend(run.advance()?.map(|key| Reverse((key, runs.len()))));
            runs.push(run);
        }
        while let Some(Reverse((key, index))) = heads.pop() {
            visit(key, &runs[index].record)?;
            heads.extend(runs[index].advance()?.map(|key| Reverse((key, index))));
        }
        Ok(())
    }

    fn spill(&mut self) -> Result<()> {
        self.index.sort_by_key(|(key, _)| *key);
        let mut write = || {
            let mut out = BufWriter::with_capacity(BUFFER_BYTES, tempfile::tempfile()?);
            for ((first, second), place) in self.index.drain(..) {
                out.write_all(
                    [first, second, place.len() as u64].map(u64::to_le_bytes).as_flattened(),
                )?;
                out.write_all(&self.bytes[place])?;
            }
            anyhow::Ok(out.into_inner()?)
        };
        let run = write()
            .context("cannot write a temporary file; set TMPDIR to a folder with more room")?;
        self.runs.push(run);
        self.bytes.clear();
        Ok(())
    }
}

struct Run<'f> {
    reader: BufReader<&'f File>,
    record: Vec<u8>,
}

impl Run<'_> {
    fn advance(&mut self) -> std::io::Result<Option<Key>> {
        if self.reader.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let mut head = [[0; 8]; 3];
        self.reader.read_exact(head.as_flattened_mut())?;
        let [first, second, length] = head.map(u64::from_le_bytes);
        self.record.resize(length as usize, 0);
        self.reader.read_exact(&mut self.record)?;
        Ok(Some((first, second)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_come_back_whole_and_in_order_across_spilled_runs() {
        let mut sorter = Sorter { run_bytes: 1_000, ..Sorter::default() };
        for number in (0..1_009u64).map(|step| step * 577 % 1_009) {
            sorter.push((number, 0), |out| Ok(write!(out, "{number}")?)).unwrap();
        }
        assert!(sorter.runs.len() > 10);
        for _ in 0..2 {
            let mut seen = Vec::new();
            let collect = |_, record: &[u8]| {
                seen.push(str::from_utf8(record)?.parse::<u64>()?);
                Ok(())
            };
            sorter.for_each(collect).unwrap();
            assert!(seen.into_iter().eq(0..1_009));
        }
    }
}
