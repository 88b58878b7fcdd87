//! Where commands write.

use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

/// Without a path, to standard output.
pub fn write_to(path: Option<&Path>, bytes: &[u8]) -> Result<()> {
    match path {
        Some(path) => {
            std::fs::write(path, bytes).with_context(|| format!("cannot write {}", path.display()))
        }
        None => Ok(io::stdout().write_all(bytes)?),
    }
}

/// Refuses an output that is one of the inputs, under any name.
pub fn ensure_spared<'a>(
    output: Option<&PathBuf>,
    inputs: impl IntoIterator<Item = &'a PathBuf>,
) -> Result<()> {
    let identity = |path: &PathBuf| {
        path.metadata().ok().filter(|file| file.is_file()).map(|file| (file.dev(), file.ino()))
    };
    let Some(written) = output.and_then(identity) else { return Ok(()) };
    inputs.into_iter().try_for_each(|input| {
        ensure!(
            identity(input) != Some(written),
            "{} is an input, and would be overwritten",
            input.display()
        );
        Ok(())
    })
}

/// For a command that has more to do than print, and so goes on when a reader such as `head` has left.
pub struct Unheeded<W>(pub W);

impl<W: Write> Write for Unheeded<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).or_else(|error| {
            if error.kind() == ErrorKind::BrokenPipe { Ok(bytes.len()) } else { Err(error) }
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
