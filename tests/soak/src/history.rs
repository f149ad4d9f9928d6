//! What every process has seen. On disk it is one file of JSON lines.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use serde::{Deserialize, Serialize};

use crate::members::Member;
use crate::schedule::Fault;
use crate::snapshot::Snapshot;

/// The name of the history's file in a run's folder.
pub const FILE: &str = "history.jsonl";

/// A moment on the machine's monotonic clock, which all processes share, or a length of time.
pub type Seconds = f64;

pub fn now() -> Seconds {
    zklb_net::sys::uptime().as_secs_f64()
}

/// A line of the history.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub at: Seconds,
    /// The process that saw the event, or `None` for the runner.
    pub by: Option<Member>,
    pub event: Event,
}

/// A session, and a number that counts its requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RequestId(pub u64, pub u64);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Event {
    /// Written before the fault begins.
    Injected(Fault),
    /// Written after it has ended.
    Healed(Fault),
    Snapshot(Snapshot),
    Crashed(String),

    /// A client has a new session, after waiting so long.
    Opened {
        session: u64,
        waited: Seconds,
    },
    Unopened(String),
    Moved {
        session: u64,
    },
    /// A session has lost this server, which did not say that it was stopping.
    Lost {
        session: u64,
        server: Member,
        cause: String,
    },

    /// Written before the request is handed to the session.
    Sent {
        request: RequestId,
        idempotent: bool,
    },
    /// Written by the handler or the program as it begins, with its term if it is a leader's.
    Ran {
        request: RequestId,
        term: Option<u64>,
    },
    Ended {
        request: RequestId,
        outcome: Outcome,
    },

    /// An HTTP/2 stream, whose calls have `stream` as their session, has been asked to leave and has done so.
    StreamMoved {
        stream: u64,
    },
    /// An HTTP/2 stream could not be opened, or has ended without a goodbye.
    StreamBroke(String),
    /// An HTTP/2 client or program has read bytes that its peer did not send.
    Corrupted(String),

    /// A lock's guard said that it was held. The holder had noted the time `asked` before it asked.
    Held {
        token: u64,
        asked: Seconds,
    },
    /// After `began`, a holder read the counter as `read`, and tried to write the next number under its guard.
    Wrote {
        token: u64,
        began: Seconds,
        read: Counter,
        landed: Landed,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Answered,
    /// The reply was not that of this request.
    Garbled,
    MayHaveRun(String),
    DidNotRun(String),
}

/// What the holders keep in a znode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Counter {
    pub value: u64,
    /// The fencing token of the holder that wrote the value.
    pub token: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Landed {
    Yes,
    No,
    Perhaps,
}

/// Appends to the history.
#[derive(Clone)]
pub struct Recorder {
    append: Arc<dyn Fn(Entry) -> io::Result<()> + Send + Sync>,
    by: Option<Member>,
}

impl Recorder {
    pub fn new(append: impl Fn(Entry) -> io::Result<()> + Send + Sync + 'static) -> Self {
        Self { append: Arc::new(append), by: None }
    }

    /// Appends to the file in `folder`. Each entry is one write, with no buffer that a kill could take along. The
    /// line break comes first, so that a line which a kill has cut short spoils no other.
    pub fn open(folder: &Path) -> io::Result<Self> {
        let file = File::options().create(true).append(true).open(folder.join(FILE))?;
        Ok(Self::new(move |entry| {
            let mut line = vec![b'\n'];
            serde_json::to_writer(&mut line, &entry)?;
            (&file).write_all(&line)
        }))
    }

    /// A recorder of what `member` sees.
    pub fn of(&self, member: Member) -> Self {
        Self { by: Some(member), ..self.clone() }
    }

    pub fn record(&self, event: Event) -> io::Result<()> {
        (self.append)(Entry { at: now(), by: self.by, event })
    }
}

/// The entries in order of time.
pub fn read(path: &Path) -> anyhow::Result<Vec<Entry>> {
    let text =
        fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let mut history = Vec::<Entry>::new();
    for (number, line) in (1..).zip(text.lines()) {
        match serde_json::from_str(line) {
            Err(cut_short) if cut_short.is_eof() => {}
            entry => history.push(entry.with_context(|| format!("line {number} is no entry"))?),
        }
    }
    history.sort_by(|a, b| a.at.total_cmp(&b.at));
    Ok(history)
}
