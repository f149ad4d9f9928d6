//! Passing roles from a predecessor to a successor. An upgrade does so over the control socket, and a reload over a
//! socket pair.
//!
//! The predecessor alone decides, by sending `commit`. Until then the successor only holds descriptors, and neither
//! reads nor writes one, so its death costs nothing. After that the predecessor never touches a stream that it has
//! sent.
//!
//! Streams pass in small batches while all the others go on, so a stream's pause does not grow with their number. One
//! batch passes before the commit, which shows that the successor can read them. The successor has made sure by then
//! that it has descriptors for the rest. One that does not take them `in_batches` is sent all before the commit.
//!
//! | | From | Message | Says |
//! |---|---|---|---|
//! | 1 | Successor | `take_over` | The latest version that it reads, and `in_batches`. An unknown first message is `refused`. |
//! | 2 | Predecessor | `sockets`, any number | Its listening sockets, and what each is for. |
//! | 3 | Predecessor | `offer` | The version that it writes, and its roles. |
//! | 4 | Successor | `ready` | The roles that it takes. The others will drain. |
//! | 5 | Predecessor | `streams`, any number | Suspended streams, with their sockets and backlogs. |
//! | 6 | Predecessor | `end` | No more come before the commit. |
//! | 7 | Successor | `holding` | It has received them all. |
//! | 8 | Predecessor | `commit` | The successor has taken over. |
//! | 9 | Both | `streams` and `holding`, in turns | The next batch, and that it has been adopted. |
//! | 10 | Predecessor | `end` | All that were open have been sent. |
//! | Then | Predecessor | `streams`, `remaining` | Streams that have opened since, and how many are left. It hangs up when it has none. |
//! | Then | Predecessor | `link`, any number | Its channel to an earlier process that still has streams. |
//! | Then | Successor | `registered`, `stopping`, `close` | A role has replaced its record, has begun to drain, or is down and closes its streams. |
//!
//! A predecessor stays for as long as it has streams with TLS. The channel to it is then a [`link`], and passes from
//! each successor to the next, so that no process or role in between has to stay. `link` and `close` go only to a
//! process that has said that it reads them.
//!
//! The predecessor waits 30 s for `ready`, and 2 s for each other step. [`channel`] has the framing, and [`message`]
//! the fields and the rules for versions. `tests/samples/handover/1.txt` has each message of version 1.

mod arrivals;
pub(super) mod channel;
pub(super) mod link;
pub(super) mod message;
pub(super) mod predecessor;
mod retired;
pub(super) mod successor;

use std::time::Duration;

use zklb_net::Backoff;

/// How long a successor has to read ZooKeeper and check its programs.
const PREPARE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long either side waits for any one step.
const STEP_TIMEOUT: Duration = Duration::from_secs(2);
/// The pauses between the looks that each side takes at its roles after the commit.
const POLL_BACKOFF: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(200));
/// The most streams that are suspended at once. In a reload each of them is open twice, for which even a full process
/// must have the descriptors.
const BATCH_SIZE: usize = 8;
