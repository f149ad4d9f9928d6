//! The file in which scripts find the process that serves.

use std::path::PathBuf;
use std::{fs, io, process};

use anyhow::Context;
use zklb_log::warn;

/// Dropping this removes the file, unless a successor has put its own id there.
pub(crate) struct PidFile {
    path: PathBuf,
    /// Where the id is until the process serves.
    draft: PathBuf,
    /// A process of another container may have the same id, so the id alone does not show whose the file is.
    is_published: bool,
}

impl PidFile {
    /// Writes the id beside `path`, so that a path which cannot be written stops the process before it has taken over.
    pub(crate) fn prepare(path: PathBuf) -> anyhow::Result<Self> {
        let file = Self {
            draft: path.with_added_extension(process::id().to_string()),
            path,
            is_published: false,
        };
        let written = match file.path.is_dir() {
            true => Err(io::ErrorKind::IsADirectory.into()),
            false => fs::write(&file.draft, own_line()),
        };
        written.with_context(|| format!("cannot write {} for --pid-file", file.path.display()))?;
        Ok(file)
    }

    /// Puts the id in place in one step, so that no reader finds the file empty.
    pub(crate) fn publish(&mut self) {
        self.is_published = true;
        if let Err(error) = fs::rename(&self.draft, &self.path) {
            warn!("cannot write {}: {error}", self.path.display());
        }
    }

    /// Leaves the file to a successor, which may not have written it yet.
    pub(crate) fn leave(self) {
        std::mem::forget(self);
    }
}

impl Drop for PidFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.draft);
        if self.is_published && fs::read_to_string(&self.path).is_ok_and(|text| text == own_line())
        {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn own_line() -> String {
    format!("{}\n", process::id())
}
