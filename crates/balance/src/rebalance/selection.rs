//! Which of a server's streams to ask to leave first.

use std::cmp::Reverse;
use std::time::Duration;

/// A connection that is older than this has not just been moved.
const SETTLED_AFTER: Duration = Duration::from_secs(60);

/// How a stream has been used.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// How long the stream has been open.
    pub age: Duration,
    /// How long it is since a byte last passed.
    pub idle: Duration,
    /// Whether the stream awaits a reply or an acknowledgement that a move could lose.
    pub is_busy: bool,
}

/// Orders streams for being asked to leave. The longest idle come first, since a quiet client loses least. Streams that
/// are new compared with the rest come later, and busy ones last.
///
/// A new connection is the only sign that a client has just been moved. Its address does not tell, because many clients
/// may share one.
pub fn in_shedding_order<T>(mut streams: Vec<(T, Usage)>) -> impl Iterator<Item = T> {
    let oldest = streams.iter().map(|(_, usage)| usage.age).max().unwrap_or_default();
    let settled_after = SETTLED_AFTER.min(oldest / 2);
    streams.sort_by_key(|(_, Usage { age, idle, is_busy })| {
        (*is_busy, Reverse((*age).min(settled_after)), Reverse(*idle))
    });
    streams.into_iter().map(|(stream, _)| stream)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quiet_streams_go_first_unless_they_have_only_just_come() {
        let streams = [
            ("waiting", 900, 90),
            ("busy", 900, 0),
            ("newest", 2, 2),
            ("quiet", 100, 80),
            ("new", 30, 9),
            ("calm", 500, 5),
        ];
        let streams = streams.map(|(name, age, idle)| {
            let [age, idle] = [age, idle].map(Duration::from_secs);
            (name, Usage { age, idle, is_busy: name == "waiting" })
        });
        let order = Vec::from_iter(in_shedding_order(streams.into()));
        assert_eq!(order, ["quiet", "calm", "busy", "new", "newest", "waiting"]);
    }
}
