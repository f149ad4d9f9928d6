//! The code keeps to its layers: crates use only lower crates, and modules do not use each other in a circle.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The folders of `crates/`, lowest first. A crate may use those of its own layer and of the layers before it.
const LAYERS: [&[&str]; 7] = [
    &["log", "net", "wire", "protocols", "balance", "localzk"],
    &["zk"],
    &["lock", "election"],
    &["registry"],
    &["client", "server", "web"],
    &["sidecar"],
    &["cli", "python"],
];

/// For each module, the modules that it uses.
type Uses = BTreeMap<String, BTreeSet<String>>;

fn crates() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates")
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path())
}

fn stem(path: &Path) -> &str {
    path.file_stem().unwrap().to_str().unwrap()
}

/// Every package that the crate in the folder `name` depends on, directly or not.
fn dependencies(name: &str, flags: &[&str]) -> BTreeSet<String> {
    let output = Command::new(env!("CARGO"))
        .args(["tree", "--locked", "--edges", "normal", "--prefix", "none"])
        .args(flags)
        .current_dir(crates().join(name))
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let tree = String::from_utf8(output.stdout).unwrap();
    tree.lines().filter_map(|line| line.split(' ').next()).map(String::from).collect()
}

/// The Rust in a file or a folder, without comments and unit tests.
fn code(path: &Path) -> String {
    if stem(path) == "tests" {
        return String::new();
    }
    if path.is_dir() {
        return children(path).map(|child| code(&child)).collect();
    }
    if path.extension().is_none_or(|extension| extension != "rs") {
        return String::new();
    }
    let text = fs::read_to_string(path).unwrap();
    let before_tests = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    before_tests.split_inclusive('\n').filter(|line| !line.trim_start().starts_with("//")).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// The names that follow `crate::` in `code`, alone or in braces.
fn names_at_the_root(code: &str) -> impl Iterator<Item = &str> {
    code.split("crate::")
        .skip(1)
        .flat_map(|rest| match rest.strip_prefix('{') {
            Some(list) => list.split(';').next().unwrap().split(',').collect(),
            None => vec![rest],
        })
        .filter_map(|path| words(path).next())
}

/// What the top-level modules of a crate use directly. An item that `lib.rs` re-exports counts for its module.
fn module_uses(folder: &Path) -> Uses {
    let root = code(&folder.join("src/lib.rs"));
    let mut homes = BTreeMap::new();
    for statement in root.split("use ").skip(1).filter_map(|rest| rest.split(';').next()) {
        let mut path = words(statement).skip_while(|word| ["crate", "self"].contains(word));
        let module = path.next().unwrap();
        homes.extend(path.map(|item| (item, module)));
    }
    let modules = Vec::from_iter(children(&folder.join("src")).filter(|it| stem(it) != "lib"));
    homes.extend(modules.iter().map(|module| (stem(module), stem(module))));

    let mut uses = Uses::new();
    for module in &modules {
        let code = code(module);
        let used = names_at_the_root(&code).filter_map(|name| homes.get(name).copied());
        let others = used.filter(|used| *used != stem(module)).map(String::from);
        uses.entry(stem(module).into()).or_default().extend(others);
    }
    uses
}

/// The modules that are part of a circle, each with the others of them that it uses.
fn circles(mut uses: Uses) -> Uses {
    // A module that uses none of the rest, or that none of the rest uses, is in no circle.
    loop {
        let before = uses.clone();
        uses.values_mut().for_each(|used| used.retain(|module| before.contains_key(module)));
        uses.retain(|module, used| {
            !used.is_empty() && before.values().any(|others| others.contains(module))
        });
        if uses == before {
            return uses;
        }
    }
}

#[test]
fn no_crate_uses_one_of_a_higher_layer() {
    let layer = |name: &str| {
        let found = LAYERS.iter().position(|layer| layer.contains(&name));
        found.unwrap_or_else(|| panic!("the crate {name} is in no layer"))
    };
    for folder in children(&crates()) {
        let name = stem(&folder);
        for package in dependencies(name, &["--all-features"]) {
            let Some(used) = package.strip_prefix("zklb-") else { continue };
            assert!(layer(used) <= layer(name), "{name} uses {used}");
            assert!(!matches!((name, used), ("client", "server") | ("server", "client")));
        }
    }
}

#[test]
fn no_crate_has_a_circle_among_its_top_level_modules() {
    let mut found = BTreeMap::new();
    for folder in children(&crates()) {
        found.insert(stem(&folder).to_owned(), circles(module_uses(&folder)));
    }
    found.retain(|_, circles| !circles.is_empty());
    assert!(found.is_empty(), "{found:?}");
}

#[test]
fn without_their_features_the_libraries_have_neither_tls_nor_metrics() {
    for name in ["lock", "election", "client", "server"] {
        assert!(dependencies(name, &[]).contains("rustls"));
        for package in dependencies(name, &["--no-default-features"]) {
            let optional = ["rustls", "aws-lc", "prometheus", "hyper"];
            assert!(!optional.iter().any(|it| package.contains(it)), "{name} has {package}");
        }
    }
}

#[test]
fn the_workspace_has_at_most_five_hidden_items() {
    let hidden = code(&crates()).matches("doc(hidden)").count();
    assert!(hidden <= 5, "{hidden} items are hidden; give them a documented interface instead");
}
