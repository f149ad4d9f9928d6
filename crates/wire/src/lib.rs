//! The zklb session protocol, as `docs/protocol.md` specifies it.
//!
//! This is for zklb's own crates. Only what those re-export is kept from release to release.
//!
//! [`Codec`] turns bytes into [`Frame`]s and back. [`Link`] runs it over any stream, and adds
//! batched writes and heartbeats. A [`Message`] is a frame, or something that peers must first agree on.
//!
//! ```
//! use zklb_wire::{Frame, Link};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), zklb_wire::LinkError> {
//! let (near, far) = tokio::io::duplex(1024);
//! let (mut near, mut far) = (Link::new(near, 1024), Link::new(far, 1024));
//!
//! near.send(Frame::Push("news".into())).await?;
//! assert_eq!(far.recv().await?, Frame::Push("news".into()));
//! # Ok(()) }
//! ```

mod codec;
mod frame;
mod heartbeat;
mod link;
mod message;
mod metadata;
#[cfg(feature = "serde")]
mod method;
mod outbound;
mod session_id;

pub use codec::{Codec, FrameError};
pub use frame::{
    Ask, Count, Farewell, Frame, HEARTBEATS, Hello, MAX_HELLO, MAX_STATE, Origin, Reason, Status,
    VERSION,
};
pub use heartbeat::Role;
pub use link::{Link, LinkError};
pub use message::{Feature, MAX_CREDENTIALS, Message, Terms};
pub use metadata::{MAX_METADATA, Metadata};
#[cfg(feature = "serde")]
pub use method::Method;
pub use session_id::SessionId;
