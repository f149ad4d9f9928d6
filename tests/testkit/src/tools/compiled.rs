//! The drivers in Java and Go, which are compiled once and then kept beside the workspace's binaries.
//!
//! `java File.java` and `go run` would compile at every start, which costs seconds of CPU while a test's clock runs.

use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use parking_lot::Mutex;
use tempfile::TempDir;

use crate::system::process::binary_folder;

/// The path of `file` in the folder `tests`.
pub(crate) fn source(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(file)
}

/// The folder that holds the compiled form of `file`. If this version of the file has not been compiled yet, that is
/// done now by the command which `compiler` gives for an empty folder, with the file as its last argument.
pub(crate) fn compiled(file: &str, compiler: impl FnOnce(&Path) -> Command) -> PathBuf {
    static COMPILING: Mutex<()> = Mutex::new(());
    let hash =
        BuildHasherDefault::<DefaultHasher>::default().hash_one(fs::read(source(file)).unwrap());
    let folder = binary_folder().join(format!("driver-{hash:016x}"));
    let _one_at_a_time = COMPILING.lock();
    if !folder.exists() {
        let output = TempDir::new_in(binary_folder()).unwrap();
        let mut command = compiler(output.path());
        let run = command.arg(source(file)).output();
        let run = run.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        assert!(run.status.success(), "{command:?}: {}", String::from_utf8_lossy(&run.stderr));
        // The rename fails if another process has been faster, and its result is as good.
        let _ = fs::rename(output.path(), &folder);
    }
    folder
}
