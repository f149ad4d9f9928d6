//! The settings that are fixed when a process starts.

use std::num::NonZeroU32;
use std::ops::RangeInclusive;
use std::time::Duration;

use zklb_zk::{DEFAULT_SESSION_TIMEOUT, SESSION_TIMEOUTS};

use super::format::{Format, POSITIVE, SIZE, Setting, TIME, TIME_OR_OFF, positive};
use super::value::{self, YEAR, or_off, time_in};

/// How long ZooKeeper keeps the nodes of a dead process.
pub const SESSION_TIMEOUT: Setting<Duration> = Setting {
    name: "session-timeout",
    default: || DEFAULT_SESSION_TIMEOUT,
    format: Format { parse: |text| time_in(SESSION_TIMEOUTS)(text), ..TIME },
};

/// The largest record that a reader takes.
pub const MAX_RECORD: Setting<usize> =
    Setting { name: "max-record", default: || 64 << 10, format: SIZE };

/// The largest request, reply or push.
pub const MAX_FRAME: Setting<usize> =
    Setting { name: "max-frame", default: || 8 << 20, format: SIZE };

/// The most that all of a server's sessions hold together, of requests and of what they have yet to write.
pub const MAX_BUFFERED: Setting<usize> = Setting {
    name: "max-buffered",
    default: || 256 << 20,
    format: Format { parse: value::memory_size, ..SIZE },
};

/// The largest hello.
pub const MAX_HELLO: Setting<usize> = Setting {
    name: "max-hello",
    default: || zklb_wire::MAX_HELLO,
    format: Format { parse: value::hello_size, ..SIZE },
};

/// The most connections that have yet to say hello.
pub const MAX_HANDSHAKES: Setting<NonZeroU32> =
    Setting { name: "max-handshakes", default: || positive(1024), format: POSITIVE };

/// The time over which a new server's share rises to the whole.
pub const SLOW_START: Setting<Duration> = Setting {
    name: "slow-start",
    default: || Duration::ZERO,
    format: Format {
        parse: |text| time_in(Duration::ZERO..=Duration::from_hours(24))(text),
        ..TIME
    },
};

/// The range of [`CHECK_INTERVAL`].
pub const CHECK_INTERVALS: RangeInclusive<Duration> = Duration::from_millis(10)..=YEAR;

/// The pause between health checks.
pub const CHECK_INTERVAL: Setting<Duration> = Setting {
    name: "check-interval",
    default: || Duration::from_secs(1),
    format: Format { parse: |text| time_in(CHECK_INTERVALS)(text), ..TIME },
};

/// How long a health check may take.
pub const CHECK_TIMEOUT: Setting<Duration> =
    Setting { name: "check-timeout", default: || Duration::from_secs(1), format: TIME };

/// The failed checks in a row that withdraw a program.
pub const CHECK_FAILURES: Setting<NonZeroU32> =
    Setting { name: "check-failures", default: || positive(2), format: POSITIVE };

/// The passed checks in a row that bring a program back.
pub const CHECK_PASSES: Setting<NonZeroU32> =
    Setting { name: "check-passes", default: || positive(1), format: POSITIVE };

/// The range of [`KEEPALIVE`]. Linux takes no longer time.
pub const KEEPALIVES: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_hours(9);

/// How long a stream is silent before TCP keepalive checks its peers.
pub const KEEPALIVE: Setting<Option<Duration>> = Setting {
    name: "keepalive",
    default: || Some(Duration::from_secs(30)),
    format: Format { parse: |text| or_off(|text| time_in(KEEPALIVES)(text))(text), ..TIME_OR_OFF },
};
