//! Where Java and ZooKeeper are on this machine.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::error::Error;

/// The class path for Debian's package. The manifest of the first jar names most dependencies, but not the logger or
/// all that TLS needs.
const DEBIAN_JARS: [&str; 5] = [
    "/usr/share/java/zookeeper.jar",
    "/usr/share/java/slf4j-simple.jar",
    "/usr/share/java/netty-codec.jar",
    "/usr/share/java/netty-resolver.jar",
    "/usr/share/java/netty-transport-native-unix-common.jar",
];
const HOMEBREW_PREFIXES: [&str; 3] = ["/opt/homebrew", "/usr/local", "/home/linuxbrew/.linuxbrew"];

#[derive(Clone, Debug)]
pub(crate) struct Install {
    pub(crate) java: PathBuf,
    pub(crate) class_path: OsString,
    pub(crate) java_options: Vec<String>,
}

impl Install {
    pub(crate) fn find() -> Result<Self, Error> {
        let class_path = match directory_in("ZOOKEEPER_HOME") {
            Some(home) => release_jars(&home).ok_or(Error::BadHome(home))?,
            None if Path::new(DEBIAN_JARS[0]).exists() => DEBIAN_JARS.join(":").into(),
            None => (homebrew("zookeeper").and_then(|keg| release_jars(&keg.join("libexec"))))
                .ok_or(Error::NotInstalled)?,
        };
        // Homebrew keeps its Java off the PATH.
        let java_home = directory_in("JAVA_HOME").or_else(|| homebrew("openjdk"));
        let java = java_home.map_or_else(|| "java".into(), |home| home.join("bin/java"));
        Ok(Self { java, class_path, java_options: Vec::new() })
    }
}

fn directory_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn homebrew(formula: &str) -> Option<PathBuf> {
    let keg = |prefix: &&str| Path::new(prefix).join("opt").join(formula);
    HOMEBREW_PREFIXES.iter().map(keg).find(|keg| keg.exists())
}

/// The class path of the release at `home`, if it has ZooKeeper's jar. A release keeps its jars in `lib`, and Homebrew
/// keeps them one level up.
fn release_jars(home: &Path) -> Option<OsString> {
    let is_ours = |name: &str| name.starts_with("zookeeper") && name.ends_with(".jar");
    let has_jar = |directory: &PathBuf| {
        let mut files = directory.read_dir().into_iter().flatten().flatten();
        files.any(|file| is_ours(&file.file_name().to_string_lossy()))
    };
    let directories = [home.join("lib"), home.to_owned()];
    let jars = env::join_paths(directories.iter().map(|directory| directory.join("*")));
    jars.ok().filter(|_| directories.iter().any(has_jar))
}
