//! Keys and values beside a request's payload.

use std::sync::Arc;
use std::{fmt, iter};

use bytes::BytesMut;

use crate::length_prefix::put_text;

/// The most bytes of metadata on one request. Each entry takes four bytes besides its key and value.
pub const MAX_METADATA: usize = 4 * 1024;

/// The key under which a typed request carries the name of its method.
pub const METHOD_KEY: &str = "zklb-method";

/// Pairs of texts, stored in their wire format. Empty metadata allocates nothing.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Metadata(Option<Arc<[u8]>>);

impl Metadata {
    /// Returns `None` unless `bytes` are whole pairs of texts.
    pub(crate) fn parse(bytes: &[u8]) -> Option<Self> {
        let mut rest = bytes;
        while !rest.is_empty() {
            entry(&mut rest)?;
        }
        Some(Self((!bytes.is_empty()).then(|| bytes.into())))
    }

    /// Sets `key`, in place of any earlier value.
    pub fn insert(&mut self, key: &str, value: &str) {
        let mut bytes = BytesMut::new();
        for (key, value) in self.iter().filter(|(other, _)| *other != key).chain([(key, value)]) {
            put_text(key, &mut bytes);
            put_text(value, &mut bytes);
        }
        self.0 = Some(bytes[..].into());
    }

    /// The value of `key`.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.iter().find_map(|(other, value)| (other == key).then_some(value))
    }

    /// The keys and values, in the order in which they were set.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        let mut rest = self.as_bytes();
        iter::from_fn(move || entry(&mut rest))
    }

    /// Whether there is no entry.
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// The entries in their wire format. They can be sent only if they are within [`MAX_METADATA`].
    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_deref().unwrap_or_default()
    }

    /// How many bytes count against the limit on a request's payload: the entries, and their length if there are any.
    pub fn size(&self) -> usize {
        self.0.as_ref().map_or(0, |bytes| size_of::<u16>() + bytes.len())
    }
}

/// Shows only the keys, because the values may be secrets.
impl fmt::Debug for Metadata {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter().map(|(key, _)| key)).finish()
    }
}

fn entry<'a>(rest: &mut &'a [u8]) -> Option<(&'a str, &'a str)> {
    let mut text = || {
        let length = rest.split_off(..size_of::<u16>())?.first_chunk()?;
        str::from_utf8(rest.split_off(..u16::from_be_bytes(*length).into())?).ok()
    };
    text().zip(text())
}
