//! What an operator does to an ensemble: changing its settings, and restoring a copy of its data.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use tempfile::TempDir;
use zklb_localzk::{Ensemble, Node};

/// Adds a line to the `zoo.cfg` of `node`. From its next start that overrules any earlier one.
pub fn reconfigure(node: &Node, setting: &str) {
    let path = node.data_directory().with_file_name("zoo.cfg");
    writeln!(File::options().append(true).open(path).unwrap(), "{setting}").unwrap();
}

/// A copy of every node's snapshots and logs.
pub struct Backup(Vec<TempDir>);

impl Backup {
    /// Copies the data of an ensemble that runs.
    pub fn of(ensemble: &Ensemble) -> Self {
        let back_up = |node: &Node| {
            let backup = TempDir::new().unwrap();
            copy_files(&node.data_directory().join("version-2"), backup.path());
            backup
        };
        Self(ensemble.nodes().iter().map(back_up).collect())
    }

    /// Kills the nodes, and puts the copy in place of their data.
    pub fn restore(&self, ensemble: &mut Ensemble) {
        ensemble.nodes_mut().iter_mut().for_each(Node::kill);
        for (node, backup) in ensemble.nodes().iter().zip(&self.0) {
            let data = node.data_directory().join("version-2");
            fs::remove_dir_all(&data).unwrap();
            fs::create_dir(&data).unwrap();
            copy_files(backup.path(), &data);
        }
    }
}

fn copy_files(from: &Path, to: &Path) {
    for file in fs::read_dir(from).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), to.join(file.file_name())).unwrap();
    }
}
