//! A holder or a waiter, as its node describes it.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use zklb_zk::Stat;

use crate::layout::name::is_zklb;

/// The most characters of an id that a message quotes.
const MAX_QUOTED: usize = 100;

/// One who holds a lock or waits for it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Participant {
    /// Its node's data: by default `hostname:pid` for ours, an IP address for Curator's locks, and nothing for kazoo's.
    /// Anyone may have written it, so escape it before printing.
    pub id: String,
    /// The time since it joined the queue, by ZooKeeper's clock and ours. For a holder this includes its wait.
    pub age: Duration,
    /// Its ZooKeeper session.
    pub session: u64,
    /// The fencing token of its node.
    pub token: u64,
    /// The name of its node.
    pub node: String,
    /// What it holds or waits for.
    pub claim: Claim,
}

/// What a [`Participant`] holds or waits for. It is displayed as its name in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Claim {
    /// A mutex, or a read-write lock for writing.
    Exclusive,
    /// A read-write lock for reading.
    Shared,
    /// A permit of a semaphore.
    Permit,
    /// The leadership of an election.
    Leader,
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Exclusive => "exclusive",
            Self::Shared => "shared",
            Self::Permit => "permit",
            Self::Leader => "leader",
        })
    }
}

impl Participant {
    /// `now` is the time since 1970.
    pub(crate) fn new(
        node: &str,
        claim: Claim,
        (data, stat): (&[u8], &Stat),
        now: Duration,
    ) -> Self {
        Self {
            id: String::from_utf8_lossy(data).into(),
            age: now.saturating_sub(Duration::from_millis(stat.ctime.unsigned_abs())),
            session: stat.ephemeral_owner as u64,
            token: stat.czxid as u64,
            node: node.into(),
            claim,
        }
    }

    /// The host and the process id in its [`id`](Self::id), where that has the form that zklb or Curator gives it by
    /// default.
    pub fn host_and_pid(&self) -> (Option<&str>, Option<u32>) {
        if self.id.parse::<IpAddr>().is_ok() {
            return (Some(&self.id), None);
        }
        let parts = self.id.rsplit_once(':').filter(|_| is_zklb(&self.node));
        match parts.and_then(|(host, number)| Some((host, number.parse().ok()?))) {
            // The id of a candidate in an election is as likely to be `host:port` as `host:pid`.
            Some((host, number)) => {
                (Some(host), Some(number).filter(|_| self.claim != Claim::Leader))
            }
            None => (None, None),
        }
    }
}

/// Escapes and shortens the id, so the result is safe to print.
impl fmt::Display for Participant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match String::from_iter(self.id.chars().take(MAX_QUOTED)).as_str() {
            "" => write!(f, "session {:#x}", self.session)?,
            id => write!(f, "{id:?}")?,
        }
        let age = humantime::format_duration(Duration::from_secs(self.age.as_secs()));
        write!(f, " (queued {age} ago)")
    }
}
