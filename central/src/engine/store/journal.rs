//! The store's one file: a header, then checksummed frames of records.
//!
//! Decisions are made in memory, so the file is only appended to, and is read only at a start.
//! Calls that arrive together share one write, and the file is synced twice a second.
//!
//! The header says how much of the file is known to be on disk. A bad frame before that point is
//! damage. A bad frame after it is a write that a crash cut short: it was either never
//! acknowledged, or falls in the last second, which a power cut may lose.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::StoreError;
use super::record::Record;

/// Version 2 only adds kinds of record, so a file of version 1 is read as it is and then added to.
pub const VERSION: u32 = 2;
const MAGIC: &[u8; 8] = b"LEVEEUSE";
pub const NAME: &str = "usage.levee";
const NEXT_NAME: &str = "usage.levee.next";

/// The magic, the version (4 bytes), the store's id (8), the length on disk (8) and a CRC-32 (4).
const HEADER_BYTES: u64 = 32;
/// The length of the records (4 bytes) and their CRC-32 (4).
const FRAME_HEAD_BYTES: u64 = 8;
/// A file under 16 MiB is not worth rewriting.
const SMALLEST_REWRITE: u64 = 16 << 20;

/// A file that frames are added to.
#[derive(Clone)]
pub struct Segment {
    file: Arc<File>,
    id: u64,
    length: u64,
}

impl Segment {
    /// Starts the file that will replace the journal.
    pub fn create(folder: &Path, id: u64) -> io::Result<Segment> {
        let segment = Segment {
            file: Arc::new(File::create(folder.join(NEXT_NAME))?),
            id,
            length: HEADER_BYTES,
        };
        segment.write_header().map(|()| segment)
    }

    /// After a failure the next frame goes to the same place, over whatever part was written.
    fn write(&mut self, records: &[u8]) -> io::Result<()> {
        if !records.is_empty() {
            let head = [records.len() as u32, crc32fast::hash(records)].map(u32::to_le_bytes);
            self.file.write_all_at(&[head.as_flattened(), records].concat(), self.length)?;
            self.length += FRAME_HEAD_BYTES + records.len() as u64;
        }
        Ok(())
    }

    /// Waits for the disk, so call it on a clone and with no lock held.
    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()?;
        self.write_header()
    }

    fn write_header(&self) -> io::Result<()> {
        let fields = [
            &MAGIC[..],
            &VERSION.to_le_bytes(),
            &self.id.to_le_bytes(),
            &self.length.to_le_bytes(),
        ]
        .concat();
        self.file.write_all_at(&[&fields[..], &crc32fast::hash(&fields).to_le_bytes()].concat(), 0)
    }
}

pub struct Journal {
    /// A random number from when the store was made. It is the epoch of durable counters.
    id: u64,
    folder: PathBuf,
    /// The open folder, which holds the lock.
    folder_handle: Arc<File>,
    current: Segment,
    /// The replacement, while one is being written. It gets every new frame too.
    next: Option<Segment>,
    synced_length: u64,
    /// The length at which a rewrite is next worth its while.
    rewrite_at: u64,
    /// After a failed sync nothing tells what the file holds, so only a rewrite makes it good.
    is_suspect: bool,
    unwritten: Vec<u8>,
    is_failing: bool,
}

impl Journal {
    /// Hands every stored record to `apply`. `new_id` is for a store that has to be made.
    pub fn open(
        folder: &Path,
        new_id: u64,
        apply: impl FnMut(Record),
    ) -> Result<Journal, StoreError> {
        let failed = |cause| StoreError::Io { path: folder.into(), cause };
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(failed)?;
        let folder_handle = File::open(folder).map_err(failed)?;
        folder_handle.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => StoreError::InUse(folder.into()),
            TryLockError::Error(cause) => failed(cause),
        })?;
        let path = folder.join(NAME);
        if !path.try_exists().map_err(failed)? {
            let create = || {
                Segment::create(folder, new_id)?.sync()?;
                fs::rename(folder.join(NEXT_NAME), &path)?;
                folder_handle.sync_all()
            };
            create().map_err(failed)?;
        }
        let file = File::options().read(true).write(true).open(&path).map_err(failed)?;
        let (id, length) = read(&file, &path, apply)?;
        file.set_len(length).map_err(failed)?;
        Ok(Journal {
            id,
            folder: folder.into(),
            folder_handle: Arc::new(folder_handle),
            current: Segment { file: Arc::new(file), id, length },
            next: None,
            synced_length: 0,
            rewrite_at: SMALLEST_REWRITE,
            is_suspect: false,
            unwritten: Vec::new(),
            is_failing: false,
        })
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Whether the last write or sync failed.
    pub fn has_failed(&self) -> bool {
        self.is_failing || self.is_suspect
    }

    pub fn append(&mut self, record: &Record) {
        record.append_to(&mut self.unwritten);
    }

    /// Writes one record at once. If that fails, the record is not tried again.
    pub fn write_now(&mut self, record: &Record) -> Result<(), StoreError> {
        if self.flush() {
            self.append(record);
            if self.flush() {
                return Ok(());
            }
            self.unwritten.clear();
        }
        Err(StoreError::Io { path: self.folder.clone(), cause: write_failed() })
    }

    pub fn unwritten_bytes(&self) -> usize {
        self.unwritten.len()
    }

    /// Returns whether all that was appended is written. What is not is tried again next time.
    pub fn flush(&mut self) -> bool {
        let result = self.current.write(&self.unwritten);
        match (&result, std::mem::replace(&mut self.is_failing, result.is_err())) {
            (Err(error), false) => log::error!(
                "cannot write to {}: {error}. Policies of an hour or longer follow their on_failure until it works again",
                self.folder.display()
            ),
            (Ok(()), true) => log::info!("writing to {} works again", self.folder.display()),
            _ => {}
        }
        if result.is_ok() {
            self.next.take_if(|next| next.write(&self.unwritten).is_err());
            self.unwritten.clear();
        }
        result.is_ok() && !self.is_suspect
    }

    /// Flushes, and returns the file if it has to be synced. Pass it to [`note_sync`](Journal::note_sync) afterwards.
    pub fn unsynced(&mut self) -> Option<Segment> {
        self.flush();
        (self.current.length > self.synced_length && !self.is_suspect).then(|| self.current.clone())
    }

    pub fn note_sync(&mut self, segment: &Segment, result: &io::Result<()>) {
        self.synced_length = segment.length;
        self.is_suspect = result.is_err();
    }

    pub fn is_rewrite_due(&self) -> bool {
        self.is_suspect || self.current.length >= self.rewrite_at
    }

    /// From now on every new frame goes to `next` as well.
    pub fn begin_rewrite(&mut self, next: Segment) {
        self.next = Some(next);
    }

    /// Adds records to the replacement, and returns the replacement as it then is.
    pub fn copy_to_next(&mut self, records: &[u8]) -> io::Result<Segment> {
        // A change that is in these records must not follow them into the new file a second time.
        self.flush();
        let is_flushed = self.unwritten.is_empty();
        let next = self.next.as_mut().filter(|_| is_flushed).ok_or_else(write_failed)?;
        next.write(records)?;
        Ok(next.clone())
    }

    /// Makes the replacement the journal. Returns the old file to close and the folder to sync,
    /// because both can be too slow to do under the lock.
    pub fn switch(&mut self) -> io::Result<(Segment, Arc<File>)> {
        let next = self.next.take().ok_or(io::Error::other("a write to the new file failed"))?;
        fs::rename(self.folder.join(NEXT_NAME), self.folder.join(NAME))?;
        (self.synced_length, self.is_suspect) = (0, false);
        Ok((std::mem::replace(&mut self.current, next), Arc::clone(&self.folder_handle)))
    }

    /// Removes what a failed rewrite left, and puts the next one off until the file has doubled.
    pub fn end_rewrite(&mut self) {
        self.rewrite_at = 2 * self.current.length + SMALLEST_REWRITE;
        self.next = None;
        let _ = fs::remove_file(self.folder.join(NEXT_NAME));
    }
}

pub fn write_failed() -> io::Error {
    io::Error::other("a write to the store's files failed")
}

/// Returns the store's id, and the length up to the end of the last whole frame.
fn read(file: &File, path: &Path, mut apply: impl FnMut(Record)) -> Result<(u64, u64), StoreError> {
    let failed = |cause| StoreError::Io { path: path.into(), cause };
    let damaged = |offset| StoreError::Damaged { path: path.into(), offset };
    let mut reader = BufReader::with_capacity(1 << 20, file);
    // The buffer grows only as bytes are read, so a damaged length cannot cause a large allocation.
    let mut next = |count: u64| {
        let mut bytes = Vec::new();
        (&mut reader).take(count).read_to_end(&mut bytes).map_err(failed)?;
        Ok::<_, StoreError>((bytes.len() as u64 == count).then_some(bytes))
    };
    let number =
        |bytes: &[u8]| bytes.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte));

    let start = next(12)?.filter(|start| start.starts_with(MAGIC)).ok_or(damaged(0))?;
    let found = number(&start[8..]) as u32;
    if found > VERSION {
        return Err(StoreError::Newer { path: path.into(), found });
    }
    let header = [start, next(HEADER_BYTES - 12)?.ok_or(damaged(0))?].concat();
    if number(&header[28..]) != u64::from(crc32fast::hash(&header[..28])) {
        return Err(damaged(0));
    }
    let (id, on_disk) = (number(&header[12..20]), number(&header[20..28]));

    let mut offset = HEADER_BYTES;
    while let Some(head) = next(FRAME_HEAD_BYTES)?
        && let Some(frame) = next(number(&head[..4]))?
        && !frame.is_empty()
        && number(&head[4..]) == u64::from(crc32fast::hash(&frame))
    {
        let mut rest = &frame[..];
        while !rest.is_empty() {
            let (record, after) = postcard::take_from_bytes(rest).map_err(|_| damaged(offset))?;
            apply(record);
            rest = after;
        }
        offset += FRAME_HEAD_BYTES + frame.len() as u64;
    }
    if offset < on_disk { Err(damaged(offset)) } else { Ok((id, offset)) }
}
