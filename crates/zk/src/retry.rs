//! Which failures pass by themselves.

use zookeeper_client::Error;

/// Whether `error` only says that the connection or the session broke. The call may have taken
/// effect. A reset or silence arrives as `Custom`, not as `ConnectionLoss`.
pub fn is_transient(error: &Error) -> bool {
    use Error::{ClientClosed, ConnectionLoss, Custom, SessionExpired, SessionMoved, Throttled};
    matches!(
        error,
        ConnectionLoss | Custom(_) | SessionExpired | SessionMoved | ClientClosed | Throttled
    )
}
