//! The cache file: the last list of servers, for a client that starts while ZooKeeper is away or far.
//!
//! The file is replaced atomically when the list changes. One that cannot be read as ours is first renamed to end in
//! `.bad`. A plain server cannot prove its service in a hello, and another program may have taken its port, so it is
//! used only if ZooKeeper confirmed it in the last five minutes. A file with plain servers is therefore written again
//! each minute.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::num::NonZeroU32;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use zklb_log::{plural, warn};
use zklb_net::sys::{spawn_blocking, unix_time};

use crate::discovery::state::DirectoryState;
use crate::records::loopback::{Locality, Loopback};
use crate::records::record::{Protocol, Record, State};
use crate::records::snapshot::{Entry, Snapshot};
use crate::registry::Registry;
use crate::text::{excerpt, loggable, trim_saved};

const VERSION: u32 = 1;
const MAX_BYTES: u64 = 16 << 20;
/// The file may be out of date, so it stands in for ZooKeeper only if that has not answered within this time.
const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
const WRITE_GAP: Duration = Duration::from_secs(1);
/// How long a plain server in the file may be used after ZooKeeper last listed it.
const PLAIN_EXPIRES_AFTER: Duration = Duration::from_mins(5);
/// How often a file with plain servers is written again, while ZooKeeper lists them.
const RENEW_EVERY: Duration = Duration::from_mins(1);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Content {
    zklb_cache: u32,
    folder: String,
    /// The ensemble that listed the servers. Only a client of the same one takes them for a guess.
    ensemble: Option<String>,
    /// When ZooKeeper was last known to list the servers, in seconds since 1970. Where it is missing, the file's
    /// modification time is used.
    confirmed: Option<u64>,
    servers: Vec<Server>,
}

/// One server in the file. Its count is left out, since that would be wrong by the time it is read, and every session
/// would cause a write.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Server {
    address: String,
    created: u64,
    protocol: Protocol,
    #[serde(default)]
    tls: bool,
    weight: NonZeroU32,
    zone: Option<String>,
    /// Whose loopback the address is on. It is saved only for a plain server, because a reboot changes it, and a server
    /// that proves its service in a hello is safe to dial even then.
    #[serde(skip_serializing_if = "Option::is_none")]
    loopback: Option<Loopback>,
}

impl Server {
    fn of(Entry { created, record, .. }: &Entry) -> Self {
        Self {
            address: record.address.to_string(),
            created: *created,
            protocol: record.protocol,
            tls: record.tls,
            weight: record.weight,
            zone: record.zone.clone(),
            loopback: record.loopback.clone().filter(|_| record.protocol == Protocol::Tcp),
        }
    }

    fn is_plain(&self) -> bool {
        self.protocol == Protocol::Tcp
    }
}

/// The usable content of a file.
#[derive(Debug, Default)]
struct Saved {
    entries: Vec<Entry>,
    /// How many plain servers were left out of `entries` because they are too old.
    expired: usize,
    ensemble: Option<String>,
}

#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("it is not a regular file")]
    Irregular,
    /// The content is not valid. Such a file is renamed, and not overwritten.
    #[error("{}", loggable(.0))]
    Content(String),
}

#[derive(Clone)]
pub(crate) struct Cache {
    path: PathBuf,
    folder: String,
    ensemble: String,
    locality: Locality,
}

impl Cache {
    pub(crate) fn new(path: PathBuf, registry: &Registry) -> Self {
        let locality = Locality::new(registry.service().ensemble());
        let ensemble = registry.service().ensemble().to_string();
        Self { path, folder: registry.folder().to_string(), ensemble, locality }
    }

    /// Uses the file if ZooKeeper is slow to answer, and then keeps it up to date. Once `closing` is cancelled, it
    /// saves for the last time and ends.
    pub(crate) async fn keep(self, state: Arc<DirectoryState>, closing: CancellationToken) {
        let mut snapshots = state.snapshot.subscribe();
        let saved = match self.blocking(Self::read).await {
            Ok(saved) => saved,
            Err(fault) => {
                warn!("ignoring the cache file {:?}: {fault}", self.path);
                let Fault::Content(_) = fault else { return };
                Saved::default()
            }
        };
        let mut written = self.servers_of(&saved.entries);
        let mut is_of_ensemble = saved.ensemble.as_ref() == Some(&self.ensemble);
        if is_of_ensemble {
            offer_guess(&saved.entries, &state);
        }
        let answer = snapshots.wait_for(|snapshot| snapshot.is_known());
        let answer = closing.run_until_cancelled(timeout(FIRST_ANSWER_TIMEOUT, answer));
        if answer.await.is_some_and(|answer| answer.is_err()) {
            self.use_saved(saved, &state);
        }

        let mut is_failing = false;
        let mut renew_at = Instant::now();
        loop {
            let is_last = closing.is_cancelled();
            let snapshot = snapshots.borrow_and_update().clone();
            // The first snapshot is published a moment before the list counts as watched.
            let age = state.freshness.lock().age().unwrap_or_default();
            let servers = self.to_save(&snapshot, &written);
            let is_due =
                age.is_zero() && Instant::now() >= renew_at && servers.iter().any(Server::is_plain);
            // Servers that are kept from an earlier list may be those of another ensemble.
            let is_stale = servers != written || !is_of_ensemble && !snapshot.entries().is_empty();
            if snapshot.is_known() && !snapshot.is_cached() && (is_stale || is_due) {
                renew_at = Instant::now() + RENEW_EVERY;
                let confirmed = unix_time().saturating_sub(age);
                is_of_ensemble |= !snapshot.entries().is_empty();
                let write = move |cache: &Self| cache.write(servers, is_of_ensemble, confirmed);
                match self.blocking(write).await {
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
            closing.run_until_cancelled(timeout(RENEW_EVERY, snapshots.changed())).await;
        }
    }

    /// What the file should hold in place of `written`.
    fn to_save(&self, snapshot: &Snapshot, written: &[Server]) -> Vec<Server> {
        if !snapshot.entries().is_empty() {
            return self.servers_of(snapshot.entries());
        }
        // An empty list more likely means that ZooKeeper has lost the records than that the service has ended, so the
        // old servers are kept. That is safe only for servers whose hello names the service.
        written.iter().filter(|server| !server.is_plain()).cloned().collect()
    }

    fn servers_of(&self, entries: &[Entry]) -> Vec<Server> {
        let is_usable = |Entry { record, .. }: &&Entry| {
            record.state == State::Up && self.locality.reaches(record)
        };
        entries.iter().filter(is_usable).map(Server::of).collect()
    }

    fn use_saved(&self, Saved { entries, expired, .. }: Saved, state: &DirectoryState) {
        if expired > 0 {
            warn!(
                "not using {} in {:?}: ZooKeeper has not listed them for {}, and another program may be at their addresses",
                plural(expired, "plain server"),
                self.path,
                humantime::format_duration(PLAIN_EXPIRES_AFTER)
            );
        }
        if entries.is_empty() {
            return;
        }
        let servers = plural(entries.len(), "server");
        warn!("ZooKeeper has not answered; using the {servers} in {:?}", self.path);
        state.snapshot.send_if_modified(|snapshot| {
            let is_unknown = !snapshot.is_known();
            if is_unknown {
                *snapshot = Arc::new(Snapshot::cached(entries));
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

    fn read(&self) -> Result<Saved, Fault> {
        match fs::metadata(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Saved::default()),
            Ok(metadata) if !metadata.is_file() => return Err(Fault::Irregular),
            _ => {}
        }
        let mut data = Vec::new();
        let file = File::open(&self.path)?;
        let modified = file.metadata()?.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default();
        file.take(MAX_BYTES + 1).read_to_end(&mut data)?;
        decode(&data, &self.folder, modified, unix_time()).map_err(Fault::Content)
    }

    fn write(
        &self,
        servers: Vec<Server>,
        is_of_ensemble: bool,
        confirmed: Duration,
    ) -> Result<Vec<Server>, Fault> {
        let path = fs::canonicalize(&self.path).unwrap_or_else(|_| self.path.clone());
        let folder = path.parent().unwrap_or(Path::new(""));
        fs::create_dir_all(folder)?;
        let content = Content {
            zklb_cache: VERSION,
            folder: self.folder.clone(),
            ensemble: is_of_ensemble.then(|| self.ensemble.clone()),
            confirmed: Some(confirmed.as_secs()),
            servers,
        };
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

/// Lets sessions try the saved servers while ZooKeeper has yet to answer. Each of those checks such a guess itself.
fn offer_guess(entries: &[Entry], state: &DirectoryState) {
    let framed = entries.iter().filter(|entry| entry.record.protocol == Protocol::Framed);
    // The guess is that all are equally loaded. Any true count has a later revision.
    let as_level = |entry: &Entry| Entry {
        record: Record { revision: 1, ..entry.record.clone() },
        ..entry.clone()
    };
    let framed = Vec::from_iter(framed.map(as_level));
    if !framed.is_empty() && state.guess.set(Arc::new(Snapshot::cached(framed))).is_ok() {
        state.listed.send_replace(());
    }
}

/// Reads a file that was last `modified` at that time. Both times count from 1970.
fn decode(data: &[u8], folder: &str, modified: Duration, now: Duration) -> Result<Saved, String> {
    if data.len() as u64 > MAX_BYTES {
        return Err("it is over 16 MiB".into());
    }
    let text = trim_saved(data);
    if text.is_empty() {
        return Ok(Saved::default());
    }
    let content: Content =
        serde_json::from_slice(text).map_err(|cause| format!("it is damaged: {cause}"))?;
    if content.zklb_cache != VERSION {
        return Err(format!("it is of version {}, not {VERSION}", content.zklb_cache));
    }
    if content.folder != folder {
        return Err(format!("it lists {}, not {folder}", excerpt(&content.folder)));
    }
    let entry = |Server { address, created, protocol, tls, weight, zone, loopback }| {
        let parsed = address.parse().map_err(|cause| format!("it is damaged: {cause}"))?;
        let record = Record { tls, weight, zone, loopback, ..Record::new(parsed, protocol) };
        Ok(Entry { id: address, created, record })
    };
    let confirmed = content.confirmed.map_or(modified, |it| Duration::from_secs(it).min(modified));
    // A time far ahead shows a clock that has been set back, so the file's age is unknown.
    let is_recent = now.abs_diff(confirmed) < PLAIN_EXPIRES_AFTER;
    let (usable, expired): (Vec<_>, Vec<_>) =
        content.servers.into_iter().partition(|server| is_recent || !server.is_plain());
    let entries = usable.into_iter().map(entry).collect::<Result<_, String>>()?;
    Ok(Saved { entries, expired: expired.len(), ensemble: content.ensemble })
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = r#"{"zklb_cache": 1, "folder": "/services/work", "servers": [
        {"address": "db:1", "created": 7, "protocol": "zklb/1", "weight": 2, "zone": "a"}]}"#;

    fn read(text: &str) -> Result<Saved, String> {
        decode(text.as_bytes(), "/services/work", Duration::ZERO, Duration::ZERO)
    }

    #[test]
    fn only_plain_servers_expire_and_by_the_earlier_of_the_files_two_times() {
        let now = Duration::from_secs(1000);
        for (protocol, confirmed, modified, usable) in [
            ("tcp", "701", 1000, 1),
            ("tcp", "700", 1000, 0),
            ("tcp", "1000", 700, 0),
            ("tcp", "null", 701, 1),
            ("tcp", "null", 700, 0),
            ("tcp", "2000", 2000, 0),
            ("zklb/1", "0", 0, 1),
            ("zklb-stream/1", "0", 0, 1),
        ] {
            let text = SAMPLE.replace("zklb/1", protocol);
            let text = text.replacen('{', &format!(r#"{{"confirmed": {confirmed},"#), 1);
            let modified = Duration::from_secs(modified);
            let saved = decode(text.as_bytes(), "/services/work", modified, now).unwrap();
            assert_eq!((saved.entries.len(), saved.expired), (usable, 1 - usable), "{text}");
        }
    }

    #[test]
    fn a_file_of_version_1_opens_however_an_editor_has_saved_it() {
        let address = "db:1".into();
        let protocol = Protocol::Framed;
        let zone = Some("a".into());
        let weight = NonZeroU32::new(2).unwrap();
        let expected =
            [Server { address, created: 7, protocol, tls: false, weight, zone, loopback: None }];
        for text in [SAMPLE, &format!("\u{feff}{}\r\n", SAMPLE.replace('\n', "\r\n"))] {
            assert_eq!(
                Vec::from_iter(read(text).unwrap().entries.iter().map(Server::of)),
                expected
            );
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
            let fault = Fault::Content(read(text).unwrap_err());
            let fault = fault.to_string();
            assert!(fault.contains(cause) && !fault.contains(char::is_control), "{fault}");
        }
    }
}
