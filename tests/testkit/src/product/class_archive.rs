//! An archive of ZooKeeper's loaded classes, with which a node starts on about two thirds of the CPU time.
//!
//! This is the JVM's class data sharing: <https://openjdk.org/jeps/350>. A JVM ignores an archive that is missing or
//! does not fit it, and one older than Java 13 ignores the options, so at worst a node starts as slowly as without.

use std::fs;
use std::path::Path;

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::sync::OnceCell;
use zklb_localzk::Ensemble;

use crate::product::cluster::Cluster;
use crate::system::process::binary_folder;
use crate::wait::eventually;

const IGNORE_UNKNOWN_OPTIONS: &str = "-XX:+IgnoreUnrecognizedVMOptions";

/// The options for a JVM that uses the archive. The first call after a clean build records the archive.
pub(super) async fn java_options() -> [String; 2] {
    static RECORDED: OnceCell<()> = OnceCell::const_new();
    let archive = binary_folder().join("zookeeper.jsa");
    if !archive.exists() {
        RECORDED.get_or_init(|| record(&archive)).await;
    }
    [IGNORE_UNKNOWN_OPTIONS.into(), format!("-XX:SharedArchiveFile={}", archive.display())]
}

/// Has an ensemble serve a few requests, and one of its nodes write the archive as it exits.
async fn record(archive: &Path) {
    let folder = TempDir::new_in(binary_folder()).unwrap();
    let recorded = folder.path().join("archive");
    let option = format!("-XX:ArchiveClassesAtExit={}", recorded.display());
    let ensemble = Ensemble::start_with(3, "", &[IGNORE_UNKNOWN_OPTIONS, &option]).await;
    let mut cluster = Cluster::on(ensemble.unwrap_or_else(|error| panic!("{error}")));
    cluster.put_record("sample", "".into()).await;
    cluster.records().await;

    let node = &mut cluster.ensemble.nodes_mut()[0];
    let pid = Pid::from_raw(node.pid().unwrap().cast_signed()).unwrap();
    kill_process(pid, Signal::TERM).unwrap();
    eventually("a node to exit", async || node.check().is_err()).await;
    let _ = fs::rename(recorded, archive);
}
