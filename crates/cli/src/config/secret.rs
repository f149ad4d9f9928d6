//! Reading a secret from the file that a setting names.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::error::ConfigError;

/// The file's text, of up to `limit` bytes. An error leaves out its name, in case the secret was given in its place.
pub(super) fn read_secret(setting: &str, path: &Path, limit: usize) -> Result<String, ConfigError> {
    let unusable = |problem| ConfigError::unusable(setting, problem);
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes))
        .map_err(|cause| unusable(format!("cannot read --{setting}: ")).because(cause))?;
    if bytes.len() > limit {
        return Err(unusable(format!("--{setting} is over {} KiB", limit / 1024)));
    }
    String::from_utf8(bytes)
        .map_err(|_| unusable(format!("--{setting} is not UTF-8 text; save it as that")))
}
