//! The file of the access log, which holds only whole lines however its writes fail.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::process::log::destination::open_for_appending;

pub(super) struct Output {
    path: PathBuf,
    file: File,
    /// The rest of a line that a failure has cut short, which goes first in the next write.
    unfinished: Vec<u8>,
}

impl Output {
    /// Opens `path` for appending. The path `-` means stdout.
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let file = match path == Path::new("-") {
            true => io::stdout().as_fd().try_clone_to_owned()?.into(),
            false => open_for_appending(path)?,
        };
        Ok(Self { path: path.into(), file, unfinished: Vec::new() })
    }

    pub(super) fn reopen(&mut self) -> io::Result<()> {
        let new = Self::open(&self.path)?;
        let identity = |file: &File| file.metadata().map(|it| (it.dev(), it.ino()));
        if identity(&new.file)? != identity(&self.file)? {
            *self = new;
        }
        Ok(())
    }

    /// Fails with the number of `lines` that are lost.
    pub(super) fn write(&mut self, lines: &[u8]) -> Result<(), (u64, io::Error)> {
        write_lines(&mut self.file, &mut self.unfinished, lines)
    }
}

fn write_lines(
    file: &mut impl Write,
    unfinished: &mut Vec<u8>,
    lines: &[u8],
) -> Result<(), (u64, io::Error)> {
    let count = |lines: &[u8]| lines.iter().filter(|byte| **byte == b'\n').count() as u64;
    if let Err((written, error)) = write_all(file, unfinished) {
        unfinished.drain(..written);
        return Err((count(lines), error));
    }
    unfinished.clear();
    write_all(file, lines).map_err(|(written, error)| {
        let (done, rest) = lines.split_at(written);
        if done.last().is_some_and(|last| *last != b'\n') {
            unfinished.extend(rest.split_inclusive(|byte| *byte == b'\n').take(1).flatten());
        }
        (count(&rest[unfinished.len()..]), error)
    })
}

/// An error comes with the number of bytes that were written before it.
fn write_all(file: &mut impl Write, bytes: &[u8]) -> Result<(), (usize, io::Error)> {
    let mut written = 0;
    while written < bytes.len() {
        match file.write(&bytes[written..]) {
            Ok(0) => return Err((written, ErrorKind::WriteZero.into())),
            Ok(more) => written += more,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err((written, error)),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_that_fills_up_and_is_cleared_has_only_whole_lines_and_the_rest_are_counted() {
        let mut disk = String::new();
        let mut unfinished = Vec::new();
        let writes = [(6, "one\ntwo\nthree\n"), (1, "four\n"), (6, "five\nsix\n"), (99, "seven\n")];
        let lost = writes.map(|(room, lines)| {
            let mut free = io::Cursor::new(vec![0; room].into_boxed_slice());
            let outcome = write_lines(&mut free, &mut unfinished, lines.as_bytes());
            disk += str::from_utf8(&free.get_ref()[..free.position() as usize]).unwrap();
            outcome.err().map_or(0, |(lost, _)| lost)
        });
        assert_eq!((&*disk, lost), ("one\ntwo\nfive\nseven\n", [1, 1, 1, 0]));
    }
}
