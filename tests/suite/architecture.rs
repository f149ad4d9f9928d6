//! What `docs/architecture.md` says of the code is so.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

const PAGE: &str = include_str!("../../docs/architecture.md");

fn crates() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates")
}

/// For each row of the table under `heading`, what is in backticks in its first and in its last cell.
fn table(heading: &str) -> Vec<(String, Vec<&'static str>)> {
    let rows = PAGE
        .lines()
        .skip_while(|line| !line.starts_with(heading))
        .skip(2)
        .take_while(|line| line.starts_with('|'));
    let quoted = |cell: &'static str| cell.split('`').skip(1).step_by(2);
    let row = |line: &'static str| {
        let mut cells = line[1..line.len() - 1].split('|');
        (quoted(cells.next().unwrap()).collect(), quoted(cells.next_back().unwrap()).collect())
    };
    let rows = Vec::from_iter(rows.map(row));
    assert!(!rows.is_empty(), "no table begins with {heading}");
    rows
}

fn cargo(arguments: &str) -> String {
    let output = Command::new(env!("CARGO"))
        .args(arguments.split(' '))
        .current_dir(crates())
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn sources(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(files) => files.map(|file| sources(&file.unwrap().path())).collect(),
        Err(_) if path.ends_with("tests.rs") => String::new(),
        Err(_) => fs::read_to_string(path).unwrap(),
    }
}

/// Each module at the top of a crate, with all those that it uses, directly or not.
fn modules(name: &str) -> BTreeMap<String, BTreeSet<String>> {
    let mut uses = BTreeMap::<String, BTreeSet<String>>::new();
    for file in fs::read_dir(crates().join(name).join("src")).unwrap() {
        let (path, text) = file.map(|file| (file.path(), sources(&file.path()))).unwrap();
        let own = path.file_stem().unwrap().to_str().unwrap();
        let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
        let used = code
            .flat_map(|line| line.split("crate::").skip(1))
            .flat_map(|rest| rest.split([':', ';']).next());
        uses.entry(own.into())
            .or_default()
            .extend(used.filter(|used| *used != own).map(String::from));
    }
    for through in Vec::from_iter(uses.keys().cloned()) {
        let further = uses[&through].clone();
        uses.values_mut()
            .filter(|used| used.contains(&through))
            .for_each(|used| used.extend(further.clone()));
    }
    uses
}

#[test]
fn the_table_of_crates_has_each_with_what_it_uses() {
    let metadata: Value =
        serde_json::from_str(&cargo("metadata --no-deps --format-version 1")).unwrap();
    let mut rows = BTreeMap::from_iter(table("| Folder in `crates/`"));
    for package in metadata["packages"].as_array().unwrap() {
        let folder = Path::new(package["manifest_path"].as_str().unwrap()).parent().unwrap();
        if folder.parent().unwrap().ends_with("crates") {
            let needed = package["dependencies"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|it| it["kind"].is_null());
            let ours = needed.filter_map(|it| it["name"].as_str()?.strip_prefix("zklb-"));
            assert_eq!(
                rows.remove(folder.file_name().unwrap().to_str().unwrap()),
                Some(ours.collect()),
                "{folder:?}"
            );
        }
    }
    assert!(rows.is_empty(), "{rows:?}");
}

#[test]
fn no_folder_uses_itself_or_a_later_one() {
    for (name, folders) in table("| Crate | Folders") {
        let uses = modules(&name);
        assert!(uses.iter().all(|(module, used)| !used.contains(module)), "{name}: {uses:#?}");
        for (index, folder) in folders.iter().enumerate() {
            let later = folders[index..].iter().find(|later| uses[*folder].contains(**later));
            assert_eq!(later, None, "{name}/{folder}");
        }
    }
}

#[test]
fn the_files_of_the_reading_order_exist() {
    for file in table("| | To follow").into_iter().flat_map(|(_, files)| files) {
        assert!(crates().join(file).exists(), "{file}");
    }
}

#[test]
fn without_their_features_the_libraries_have_neither_tls_nor_metrics() {
    for package in ["lock", "election", "client", "server"] {
        let tree =
            |flags| cargo(&format!("tree --locked --edges normal --package zklb-{package}{flags}"));
        let bare = tree(" --no-default-features");
        assert!(tree("").contains("rustls"));
        assert!(
            !["rustls", "aws-lc", "prometheus", "hyper"].iter().any(|it| bare.contains(it)),
            "{bare}"
        );
    }
}
