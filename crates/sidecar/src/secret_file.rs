//! Reading a file of passwords. It is read whenever it is needed, so that a password can be changed with no reload.

use std::io;
use std::path::Path;

use tokio::fs::File;
use tokio::io::AsyncReadExt;

const LARGEST: u64 = 1 << 20;

/// The file's text, without any byte order mark. An error leaves out its name, in case a password was given in its
/// place.
pub(crate) async fn read(path: &Path) -> io::Result<String> {
    let mut text = String::new();
    if File::open(path).await?.take(LARGEST + 1).read_to_string(&mut text).await? as u64 > LARGEST {
        return Err(io::Error::other("it is over 1 MiB"));
    }
    Ok(text.trim_start_matches('\u{feff}').into())
}
