//! The last directory in a file, for a client that starts while ZooKeeper is away.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::num::NonZeroU32;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use zklb_log::{plural, warn};
use zklb_zk::sys::spawn_blocking;

use crate::discovery::state::DirectoryState;
use crate::records::record::{Protocol, Record};
use crate::records::snapshot::{Entry, Snapshot};
use crate::registry::Registry;
use crate::text::{excerpt, loggable, trim_saved};

const VERSION: u32 = 1;
const MAX_BYTES: u64 = 16 << 20;
/// The file may be old, so it is used only when ZooKeeper has had this long.
const FIRST_ANSWER_WITHIN: Duration = Duration::from_secs(1);
const WRITE_GAP: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Content {
    zklb_cache: u32,
    folder: String,
    servers: Vec<Server>,
}

/// No count, which would be wrong by the time it is read and would make every session a write.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Server {
    address: String,
    created: u64,
    protocol: Protocol,
    #[serde(default)]
    tls: bool,
    weight: NonZeroU32,
    zone: Option<String>,
}

#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("it is not a regular file")]
    Irregular,
    /// What is in the file is set aside, and not overwritten.
    #[error("{}", loggable(.0))]
    Content(String),
}

#[derive(Clone)]
pub(crate) struct Cache {
    path: PathBuf,
    folder: String,
}

impl Cache {
    pub(crate) fn new(path: PathBuf, registry: &Registry) -> Self {
        Self { path, folder: registry.folder().to_string() }
    }

    /// Once `closing` is cancelled, it saves what there is to save and ends.
    pub(crate) async fn keep(self, state: Arc<DirectoryState>, closing: CancellationToken) {
        let mut snapshots = state.snapshot.subscribe();
        let saved = match self.blocking(Self::read).await {
            Ok(saved) => saved,
            Err(fault) => {
                warn!("ignoring the cache file {:?}: {fault}", self.path);
                let Fault::Content(_) = fault else { return };
                Vec::new()
            }
        };
        let mut written = servers_of(&saved);
        let answer = snapshots.wait_for(|snapshot| snapshot.is_known());
        let answer = closing.run_until_cancelled(timeout(FIRST_ANSWER_WITHIN, answer));
        if answer.await.is_some_and(|answer| answer.is_err()) && !saved.is_empty() {
            self.use_saved(saved, &state);
        }

        let mut is_failing = false;
        loop {
            let is_last = closing.is_cancelled();
            let servers = servers_of(snapshots.borrow_and_update().entries());
            // A list that has emptied is more likely ZooKeeper's loss than the service's end.
            if servers != written && !servers.is_empty() {
                match self.blocking(move |cache| cache.write(servers)).await {
                    Ok(servers) => (written, is_failing) = (servers, false),
                    Err(_) if is_failing => {}
                    Err(fault) => {
                        warn!("cannot write the cache file {:?}: {fault}", self.path);
                        is_failing = true;
                    }
                }
            }
            if is_last {
                return;
            }
            closing.run_until_cancelled(sleep(WRITE_GAP)).await;
            closing.run_until_cancelled(snapshots.changed()).await;
        }
    }

    fn use_saved(&self, saved: Vec<Entry>, state: &DirectoryState) {
        let servers = plural(saved.len(), "server");
        warn!("ZooKeeper has not answered; using the {servers} in {:?}", self.path);
        state.snapshot.send_if_modified(|snapshot| {
            let is_unknown = !snapshot.is_known();
            if is_unknown {
                *snapshot = Arc::new(Snapshot::new(saved, Instant::now()));
            }
            is_unknown
        });
        state.listed.send_replace(());
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Fault> {
        let cache = self.clone();
        spawn_blocking(move || work(&cache)).await.map_err(io::Error::from)?
    }

    fn read(&self) -> Result<Vec<Entry>, Fault> {
        match fs::metadata(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            Ok(metadata) if !metadata.is_file() => return Err(Fault::Irregular),
            _ => {}
        }
        let mut data = Vec::new();
        File::open(&self.path)?.take(MAX_BYTES + 1).read_to_end(&mut data)?;
        decode(&data, &self.folder).map_err(Fault::Content)
    }

    fn write(&self, servers: Vec<Server>) -> Result<Vec<Server>, Fault> {
        let path = fs::canonicalize(&self.path).unwrap_or_else(|_| self.path.clone());
        let folder = path.parent().unwrap_or(Path::new(""));
        fs::create_dir_all(folder)?;
        let content = Content { zklb_cache: VERSION, folder: self.folder.clone(), servers };
        let mut file = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o644))
            .tempfile_in(folder)?;
        file.write_all(&serde_json::to_vec_pretty(&content).map_err(io::Error::from)?)?;
        file.as_file().sync_all()?;
        if let Err(Fault::Content(_)) = self.read() {
            let aside = path.with_added_extension("bad");
            fs::rename(&path, &aside)?;
            warn!("what was in the cache file is now in {aside:?}");
        }
        file.persist(path).map_err(io::Error::from)?;
        Ok(content.servers)
    }
}

fn servers_of(entries: &[Entry]) -> Vec<Server> {
    let server = |Entry { created, record, .. }: &Entry| Server {
        address: record.address.to_string(),
        created: *created,
        protocol: record.protocol,
        tls: record.tls,
        weight: record.weight,
        zone: record.zone.clone(),
    };
    entries.iter().map(server).collect()
}

fn decode(data: &[u8], folder: &str) -> Result<Vec<Entry>, String> {
    if data.len() as u64 > MAX_BYTES {
        return Err("it is over 16 MiB".into());
    }
    let text = trim_saved(data);
    if text.is_empty() {
        return Ok(Vec::new());
    }
    let content: Content =
        serde_json::from_slice(text).map_err(|cause| format!("it is damaged: {cause}"))?;
    if content.zklb_cache != VERSION {
        return Err(format!("it is of version {}, not {VERSION}", content.zklb_cache));
    }
    if content.folder != folder {
        return Err(format!("it lists {}, not {folder}", excerpt(&content.folder)));
    }
    let entry = |Server { address, created, protocol, tls, weight, zone }| {
        let parsed = address.parse().map_err(|cause| format!("it is damaged: {cause}"))?;
        let record = Record { tls, weight, zone, ..Record::new(parsed, protocol) };
        Ok(Entry { id: address, created, record })
    };
    content.servers.into_iter().map(entry).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = r#"{"zklb_cache": 1, "folder": "/services/work", "servers": [
        {"address": "db:1", "created": 7, "protocol": "zklb/1", "weight": 2, "zone": "a"}]}"#;

    #[test]
    fn a_file_of_version_1_opens_however_an_editor_has_saved_it() {
        let (address, protocol, zone) = ("db:1".into(), Protocol::Framed, Some("a".into()));
        let weight = NonZeroU32::new(2).unwrap();
        let expected = [Server { address, created: 7, protocol, tls: false, weight, zone }];
        for text in [SAMPLE, &format!("\u{feff}{}\r\n", SAMPLE.replace('\n', "\r\n"))] {
            assert_eq!(servers_of(&decode(text.as_bytes(), "/services/work").unwrap()), expected);
        }
    }

    #[test]
    fn each_fault_is_named_in_words_that_are_safe_to_log() {
        for (text, cause) in [
            (&SAMPLE[..90], "damaged: EOF"),
            (&SAMPLE.replace(": 1,", ": 2,"), "version 2"),
            (&SAMPLE.replace("work", "\\u001b"), "not /services/work"),
            (&SAMPLE.replace("db:1", "db"), "damaged"),
            (&SAMPLE.replace(": 2,", ": 0,"), "damaged"),
        ] {
            let fault = Fault::Content(decode(text.as_bytes(), "/services/work").unwrap_err());
            let fault = fault.to_string();
            assert!(fault.contains(cause) && !fault.contains(char::is_control), "{fault}");
        }
    }
}
