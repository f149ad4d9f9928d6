//! The key of a client's sessions, or of a connector's streams.

use std::sync::Arc;

use bytes::Bytes;
use zklb_balance::Policy;
use zklb_wire::{MAX_KEY, WantedKey};

use crate::error::ConnectError;
use crate::placement::Placer;

#[derive(Clone, Debug)]
pub(crate) struct Key {
    pub(crate) value: Option<Arc<[u8]>>,
    /// Whether the application relies on `value` to decide the server.
    is_required: bool,
    /// Whether the application's own policy reads keys. An operator may overrule that policy with a live setting.
    policy_uses_keys: bool,
}

impl Key {
    /// No key, for an application that has chosen `policy`.
    pub(crate) fn none(policy: &Policy) -> Self {
        Self { value: None, is_required: false, policy_uses_keys: uses_keys(policy) }
    }

    /// A key that must decide the server.
    pub(crate) fn binding(&self, value: &[u8]) -> Self {
        Self { is_required: true, ..self.optional(value) }
    }

    /// A key that the policy may ignore.
    pub(crate) fn optional(&self, value: &[u8]) -> Self {
        Self {
            value: Some(value.into()),
            is_required: false,
            policy_uses_keys: self.policy_uses_keys,
        }
    }

    /// What to name in a hello, for servers that own keys. One byte over their limit is enough to be denied.
    pub(crate) fn wanted(&self) -> Option<Box<WantedKey>> {
        let key = self.value.as_ref().filter(|_| self.is_required)?;
        let name = Bytes::copy_from_slice(&key[..key.len().min(MAX_KEY + 1)]);
        Some(Box::new(WantedKey { name, ticket: 0, is_handover: false }))
    }

    /// Fails if a required key is ignored. Call it after a placement, because the live settings have been read by then.
    pub(crate) fn check(&self, placer: &Placer) -> Result<(), ConnectError> {
        let uses_keys_now = || placer.discovery().settings(|it| uses_keys(&it.values.policy));
        if self.is_required && !self.policy_uses_keys && !uses_keys_now() {
            return Err(ConnectError::KeyWithoutHashing);
        }
        Ok(())
    }
}

fn uses_keys(policy: &Policy) -> bool {
    matches!(policy, Policy::Hash | Policy::Custom(_))
}
