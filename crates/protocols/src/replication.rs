//! A database server's place in its replicated set, and what follows from comparing two such places.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Whether a database server takes writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// It takes writes.
    Primary,
    /// It replays the writes of another server.
    Replica,
}

/// Which log of writes a server follows. A promotion begins a new one, which branches off the old.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum History {
    /// That of a PostgreSQL server.
    Postgres {
        /// The system identifier, which all physical copies of a cluster share.
        system: String,
        /// Rises with every promotion. A replica tells an ordinary user an earlier one for a while.
        timeline: u32,
    },
    /// That of a Redis server.
    Redis {
        /// The replication id.
        id: String,
        /// The replication id before the latest promotion.
        previous: Option<String>,
    },
}

/// A server's role, and how much of which history it has.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Position {
    /// Whether it takes writes.
    pub role: Role,
    /// The log that it follows.
    pub history: History,
    /// The bytes of that log which it has applied.
    pub offset: u64,
    /// The offset at which its history has left the previous one, if the server can tell.
    pub branched_at: Option<u64>,
}

/// Whether a server has all the writes that another had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// It has them all.
    Reached,
    /// It lacks some, and may yet get them.
    Behind,
    /// It belongs to another set, or its history has branched off before them.
    Diverged,
}

impl Position {
    /// Whether the two servers are copies of the same data, so that their offsets can be compared.
    pub fn is_related_to(&self, other: &Self) -> bool {
        match (&self.history, &other.history) {
            (History::Postgres { system, .. }, History::Postgres { system: other, .. }) => {
                system == other
            }
            _ => self.has_history_of(other) || self.supersedes(other) || other.supersedes(self),
        }
    }

    /// Whether a promotion has come after the history of `other`, and this server knows of it.
    pub fn supersedes(&self, other: &Self) -> bool {
        match (&self.history, &other.history) {
            (
                History::Postgres { system, timeline },
                History::Postgres { system: other_system, timeline: other_timeline },
            ) => system == other_system && timeline > other_timeline,
            (History::Redis { previous, .. }, History::Redis { id: other_id, .. }) => {
                previous.as_ref() == Some(other_id) && !self.has_history_of(other)
            }
            _ => false,
        }
    }

    /// Whether a client that has seen the server at `earlier` would find all of that here.
    pub fn progress_from(&self, earlier: &Self) -> Progress {
        let has_branched_too_soon =
            self.supersedes(earlier) && self.branched_at.is_none_or(|at| at < earlier.offset);
        let is_outdated = earlier.supersedes(self);
        // What is on the later history must be had from that, unless it was there before the branch.
        let lacks_branch = is_outdated && earlier.branched_at.is_none_or(|at| at < earlier.offset);
        if !self.is_related_to(earlier)
            || has_branched_too_soon
            || is_outdated && self.role == Role::Primary
        {
            Progress::Diverged
        } else if self.offset < earlier.offset || lacks_branch {
            Progress::Behind
        } else {
            Progress::Reached
        }
    }

    /// Fills in what a PostgreSQL replica does not tell an ordinary user. The `published` history is what its observer
    /// has found, and `branch` is the primary's history with the offset at which that has begun.
    pub fn complete(&mut self, published: Option<&History>, branch: Option<&(History, u64)>) {
        let (Role::Replica, History::Postgres { system, timeline }) =
            (self.role, &mut self.history)
        else {
            return;
        };
        if let Some(History::Postgres { system: same, timeline: later }) = published
            && same == system
        {
            *timeline = (*timeline).max(*later);
        }
        self.branched_at =
            branch.filter(|(history, _)| *history == self.history).map(|(_, at)| *at);
    }

    fn has_history_of(&self, other: &Self) -> bool {
        match (&self.history, &other.history) {
            (History::Redis { id, .. }, History::Redis { id: other, .. }) => id == other,
            (own, other) => own == other,
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Primary => "primary",
            Self::Replica => "replica",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Progress::{Behind, Diverged, Reached};
    use super::Role::{Primary, Replica};
    use super::*;

    fn postgres(role: Role, timeline: u32, offset: u64, branched_at: Option<u64>) -> Position {
        let history = History::Postgres { system: "7".into(), timeline };
        Position { role, history, offset, branched_at }
    }

    fn redis(role: Role, id: &str, offset: u64, previous: Option<(&str, u64)>) -> Position {
        let history = History::Redis { id: id.into(), previous: previous.map(|it| it.0.into()) };
        Position { role, history, offset, branched_at: previous.map(|it| it.1) }
    }

    #[test]
    fn a_promoted_server_has_only_what_it_had_replayed_however_far_it_has_come_since() {
        let seen = postgres(Primary, 1, 100, None);
        assert_eq!(postgres(Primary, 2, 900, Some(100)).progress_from(&seen), Reached);
        assert_eq!(postgres(Primary, 2, 900, Some(99)).progress_from(&seen), Diverged);
        assert_eq!(postgres(Primary, 2, 900, None).progress_from(&seen), Diverged);

        let seen = redis(Primary, "a", 100, None);
        assert_eq!(redis(Primary, "b", 900, Some(("a", 100))).progress_from(&seen), Reached);
        assert_eq!(redis(Primary, "b", 900, Some(("a", 99))).progress_from(&seen), Diverged);
    }

    #[test]
    fn what_a_replica_had_beyond_the_branch_is_on_no_server_of_the_later_timeline() {
        let branch = (postgres(Primary, 2, 900, None).history, 100);
        let completed = |published: u32, offset| {
            let mut position = postgres(Replica, 1, offset, None);
            position.complete(Some(&postgres(Replica, published, 0, None).history), Some(&branch));
            position
        };
        assert_eq!(completed(2, 900).progress_from(&completed(1, 200)), Diverged);
        assert_eq!(completed(2, 900).progress_from(&completed(1, 100)), Reached);
        assert_eq!(completed(2, 900).progress_from(&completed(2, 200)), Reached);
        assert_eq!(
            postgres(Primary, 2, 900, Some(100)).progress_from(&completed(1, 200)),
            Diverged
        );
    }

    #[test]
    fn a_replica_may_catch_up_and_a_server_of_another_set_never_does() {
        let seen = postgres(Primary, 2, 100, None);
        assert_eq!(postgres(Replica, 2, 99, None).progress_from(&seen), Behind);
        assert_eq!(postgres(Replica, 2, 100, None).progress_from(&seen), Reached);
        assert_eq!(postgres(Replica, 1, 900, None).progress_from(&seen), Behind);
        assert_eq!(postgres(Primary, 1, 900, None).progress_from(&seen), Diverged);
        let history = History::Postgres { system: "8".into(), timeline: 2 };
        assert_eq!(Position { history, ..seen.clone() }.progress_from(&seen), Diverged);

        let seen = redis(Primary, "a", 100, None);
        assert_eq!(redis(Replica, "a", 99, None).progress_from(&seen), Behind);
        assert_eq!(redis(Primary, "restarted", 900, None).progress_from(&seen), Diverged);
    }
}
