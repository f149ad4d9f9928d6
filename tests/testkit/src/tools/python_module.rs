//! zklb's module for Python, laid out as in its wheel, from the sources and the library that cargo has built.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::product::cluster::Cluster;
use crate::system::process::{binary_folder, without_settings};
use crate::tools::compiled::source;

/// A folder from which Python can import `zklb`.
pub struct PythonModule(TempDir);

impl Default for PythonModule {
    fn default() -> Self {
        let folder = TempDir::new().unwrap();
        let package = folder.path().join("zklb");
        fs::create_dir(&package).unwrap();
        for file in fs::read_dir(source("../crates/python/python/zklb")).unwrap() {
            let file = file.unwrap();
            symlink(file.path(), package.join(file.file_name())).unwrap();
        }
        symlink(binary_folder().join("libzklb_python.so"), package.join("_native.abi3.so"))
            .unwrap();
        Self(folder)
    }
}

impl PythonModule {
    /// The interpreter that has the current stock libraries.
    pub fn interpreter() -> PathBuf {
        binary_folder().join("../grpcio/bin/python")
    }

    /// That interpreter, with this module.
    pub fn python(&self) -> Command {
        // A shell's background job ignores SIGINT. Python would inherit that, and raise no KeyboardInterrupt.
        let mut python = without_settings(Command::new("env"));
        python.arg("--default-signal=INT").arg(Self::interpreter());
        python.env("PYTHONPATH", self.0.path()).args(["-B", "-u"]);
        python
    }

    /// Runs `script` of `tests/python`, with `cluster` in `ZKLB_ZK` and `ZKLB_SERVICE`, and our commands in `BINARIES`.
    pub fn script(&self, script: &str, cluster: &Cluster) -> Command {
        let mut python = self.python();
        python.env("ZKLB_ZK", &cluster.zk).env("ZKLB_SERVICE", &cluster.name);
        python.env("BINARIES", binary_folder()).arg(source("python").join(script));
        python
    }
}
