//! The key of a client's sessions, or of a connector's streams.

use std::sync::Arc;

use zklb_balance::Policy;

use crate::error::ConnectError;
use crate::placement::Placer;

#[derive(Clone, Debug)]
pub(crate) struct Key {
    pub(crate) value: Option<Arc<[u8]>>,
    /// Whether the application counts on `value` to decide the server.
    is_binding: bool,
    /// Whether the application's own policy reads keys. An operator may overrule that policy with a live setting.
    is_read: bool,
}

impl Key {
    /// No key, for an application that has chosen `policy`.
    pub(crate) fn none(policy: &Policy) -> Self {
        Self { value: None, is_binding: false, is_read: reads_keys(policy) }
    }

    /// A key that must decide the server.
    pub(crate) fn binding(&self, value: &[u8]) -> Self {
        Self { is_binding: true, ..self.optional(value) }
    }

    /// A key for any policy that wants one.
    pub(crate) fn optional(&self, value: &[u8]) -> Self {
        Self { value: Some(value.into()), is_binding: false, is_read: self.is_read }
    }

    /// Fails if a binding key is ignored. Call it after a placement, by when the live settings have been read.
    pub(crate) fn check(&self, placer: &Placer) -> Result<(), ConnectError> {
        let is_read_now = || placer.discovery().settings(|it| reads_keys(&it.values.policy));
        if self.is_binding && !self.is_read && !is_read_now() {
            return Err(ConnectError::KeyWithoutHashing);
        }
        Ok(())
    }
}

fn reads_keys(policy: &Policy) -> bool {
    matches!(policy, Policy::Hash | Policy::Custom(_))
}
