//! The drivers in `tests/curator`, on Debian's Curator.

use std::path::Path;
use std::process::Command;

const JARS: &str = "zookeeper zookeeper-jute curator-client curator-framework curator-recipes \
    curator-x-discovery guava jackson-core jackson-databind jackson-annotations slf4j-api slf4j-nop";

/// A command that runs the driver in the file `source`.
pub fn java(source: &str) -> Command {
    let jars: Vec<_> = JARS.split(' ').map(|jar| format!("/usr/share/java/{jar}.jar")).collect();
    for jar in &jars {
        assert!(Path::new(jar).exists(), "{jar} is missing; scripts/test installs it");
    }
    let mut java = Command::new("java");
    java.args(["-cp", &jars.join(":")])
        .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/curator").join(source));
    java
}
