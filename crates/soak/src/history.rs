//! The one file of JSON lines to which every process appends what it sees.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::cast::Member;
use crate::census::Census;
use crate::schedule::Fault;

/// Its name in a run's folder.
pub(crate) const FILE: &str = "history.jsonl";

/// A moment on the machine's monotonic clock, which all processes share, or a length of time.
pub(crate) type Seconds = f64;

pub(crate) fn now() -> Seconds {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// A line of the history.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) at: Seconds,
    /// Nobody, for the conductor.
    pub(crate) by: Option<Member>,
    pub(crate) event: Event,
}

/// A session, and a number that counts its requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct RequestId(pub(crate) u64, pub(crate) u64);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Event {
    /// Written before the fault begins.
    Struck(Fault),
    /// Written after it has ended.
    Healed(Fault),
    Census(Census),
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
    /// Written by the handler, with its term if it is a leader's.
    Ran {
        request: RequestId,
        term: Option<u64>,
    },
    Ended {
        request: RequestId,
        outcome: Outcome,
    },

    /// A guard said that it was held, to a question put after `asked`.
    Held {
        token: u64,
        asked: Seconds,
    },
    /// A holder read the counter as `read`, and tried to write the next number under its guard.
    Wrote {
        token: u64,
        read: Counter,
        landed: Landed,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Outcome {
    Answered,
    /// The reply was not that of this request.
    Garbled,
    MayHaveRun(String),
    DidNotRun(String),
}

/// What the holders keep in a znode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Counter {
    pub(crate) value: u64,
    /// Its writer's.
    pub(crate) token: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Landed {
    Yes,
    No,
    Perhaps,
}

/// Appends to the history.
#[derive(Clone)]
pub(crate) struct Recorder {
    file: Arc<File>,
    by: Option<Member>,
}

impl Recorder {
    pub(crate) fn open(folder: &Path, by: Option<Member>) -> io::Result<Self> {
        let file = File::options().create(true).append(true).open(folder.join(FILE))?;
        Ok(Self { file: file.into(), by })
    }

    /// One write, with no buffer that a kill could take along. The line break comes first, so that a
    /// line which a kill has cut short spoils no other.
    pub(crate) fn record(&self, event: Event) -> io::Result<()> {
        let mut line = vec![b'\n'];
        serde_json::to_writer(&mut line, &Entry { at: now(), by: self.by, event })?;
        (&*self.file).write_all(&line)
    }
}

/// The entries in order of time.
pub(crate) fn read(path: &Path) -> anyhow::Result<Vec<Entry>> {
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
