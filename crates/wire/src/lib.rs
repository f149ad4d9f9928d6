//! The zklb session protocol, as `docs/reference/protocol.md` specifies it.
//!
//! This crate is for zklb's own crates. Only the items that those re-export are stable between releases.
//!
//! A [`Frame`] is one message, and can be [encoded](Frame::encode) and [decoded](Frame::decode) with no I/O. A
//! [`Link`] exchanges frames over any stream, and adds batched writes and heartbeats.
//!
//! ```
//! use zklb_wire::{Frame, Link};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), zklb_wire::LinkError> {
//! let (near, far) = tokio::io::duplex(1024);
//! let mut near = Link::new(near, 1024);
//! let mut far = Link::new(far, 1024);
//!
//! near.send(Frame::Push("news".into())).await?;
//! assert_eq!(far.recv().await?, Frame::Push("news".into()));
//! # Ok(()) }
//! ```

mod capabilities;
mod codec;
mod frame;
mod heartbeat;
mod key_handover;
mod length_prefix;
mod link;
mod metadata;
#[cfg(feature = "serde")]
mod method;
mod outbound;
mod session_id;

pub use capabilities::{Capabilities, Feature};
pub use codec::FrameError;
pub use frame::{
    Ask, Frame, GoodbyeReason, HEARTBEATS, Hello, MAX_CREDENTIALS, MAX_HELLO, MAX_KEY, MAX_STATE,
    Origin, PART_OVERHEAD, Reason, Status, VERSION, WantedKey,
};
pub use heartbeat::Role;
pub use key_handover::{Follower, KeyHandover};
pub use link::{Link, LinkError};
pub use metadata::{MAX_METADATA, METHOD_KEY, Metadata};
#[cfg(feature = "serde")]
pub use method::Method;
pub use session_id::SessionId;
