//! The drivers in `tests/curator` and `tests/grpc`, on Debian's libraries.

use std::path::Path;
use std::process::Command;

const CURATOR: &str = "zookeeper zookeeper-jute curator-client curator-framework curator-recipes \
    curator-x-discovery guava jackson-core jackson-databind jackson-annotations slf4j-api slf4j-nop";
const GRPC: &str = "grpc-api grpc-context grpc-core grpc-netty grpc-stub guava perfmark-api \
    netty-buffer netty-codec netty-codec-http netty-codec-http2 netty-common netty-handler \
    netty-handler-proxy netty-resolver netty-transport";
/// These lower the CPU of a short run, and are for drivers whose speed is not measured.
pub(crate) const QUICK_START: [&str; 2] = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"];

/// A command that runs the Curator driver in the file `source`.
pub fn java(source: &str) -> Command {
    command(CURATOR, &[], &format!("curator/{source}"))
}

/// A command that runs the gRPC driver in the file `source`.
pub(crate) fn grpc_java(source: &str) -> Command {
    command(GRPC, &QUICK_START, &format!("grpc/{source}"))
}

fn command(jars: &str, options: &[&str], source: &str) -> Command {
    let jars: Vec<_> = jars.split(' ').map(|jar| format!("/usr/share/java/{jar}.jar")).collect();
    for jar in &jars {
        assert!(
            Path::new(jar).exists(),
            "{jar} is missing; scripts/test or scripts/bench installs it"
        );
    }
    let mut java = Command::new("java");
    java.args(options)
        .args(["-cp", &jars.join(":")])
        .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(source));
    java
}
