//! The drivers in `tests/curator` and `tests/grpc`, on Debian's libraries.

use std::env::join_paths;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::tools::compiled::compiled;

const CURATOR: &str = "zookeeper zookeeper-jute curator-client curator-framework curator-recipes \
    curator-x-discovery guava jackson-core jackson-databind jackson-annotations slf4j-api slf4j-nop";
const GRPC: &str = "grpc-api grpc-context grpc-core grpc-netty grpc-stub guava perfmark-api \
    netty-buffer netty-codec netty-codec-http netty-codec-http2 netty-common netty-handler \
    netty-handler-proxy netty-resolver netty-transport";
/// These options lower the CPU time of a short run.
const QUICK_START: [&str; 2] = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"];

/// A command that runs the Curator driver in the file `source`.
pub fn java(source: &str) -> Command {
    // Only the benchmarks are optimised, and they must not slow Curator down.
    let options: &[_] = if cfg!(debug_assertions) { &QUICK_START } else { &[] };
    command(CURATOR, options, &format!("curator/{source}"))
}

/// A command that runs the gRPC driver in the file `source`.
pub(crate) fn grpc_java(source: &str) -> Command {
    command(GRPC, &QUICK_START, &format!("grpc/{source}"))
}

/// A command that runs the driver of the JDK's own HTTP client.
pub(crate) fn jdk_client() -> Command {
    command("", &QUICK_START, "http2/JdkClient.java")
}

/// A command that runs the driver of PostgreSQL's JDBC.
pub(crate) fn jdbc() -> Command {
    command("postgresql", &QUICK_START, "databases/Jdbc.java")
}

fn command(jars: &str, options: &[&str], source: &str) -> Command {
    let jars =
        jars.split_whitespace().map(|jar| PathBuf::from(format!("/usr/share/java/{jar}.jar")));
    let mut class_path = Vec::from_iter(jars);
    for jar in &class_path {
        assert!(jar.exists(), "{jar:?} is missing; scripts/test or scripts/bench installs it");
    }
    let classes = compiled(source, |output| {
        let mut javac = Command::new("javac");
        javac
            .args(QUICK_START.map(|option| format!("-J{option}")))
            .args(["-proc:none", "-d"])
            .arg(output);
        javac
            .arg("-cp")
            .arg(join_paths(class_path.iter().map(PathBuf::as_path).chain([output])).unwrap());
        javac
    });
    class_path.push(classes);
    let mut java = Command::new("java");
    java.args(options).arg("-cp").arg(join_paths(class_path).unwrap());
    java.arg(Path::new(source).file_stem().unwrap());
    java
}
