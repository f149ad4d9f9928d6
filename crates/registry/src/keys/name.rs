//! The name of a key.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use zklb_wire::MAX_KEY;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b':');

/// Any text of 1 to 255 bytes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeyName {
    text: Arc<str>,
    znode: Arc<str>,
}

/// Why bytes are no [`KeyName`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a key must be UTF-8 text of 1 to {MAX_KEY} bytes")]
pub struct KeyNameError;

impl KeyName {
    /// The key with these bytes.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, KeyNameError> {
        str::from_utf8(bytes).map_err(|_| KeyNameError)?.parse()
    }

    /// The key as it was given.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub(super) fn znode(&self) -> &str {
        &self.znode
    }
}

impl FromStr for KeyName {
    type Err = KeyNameError;

    fn from_str(text: &str) -> Result<Self, KeyNameError> {
        if !(1..=MAX_KEY).contains(&text.len()) {
            return Err(KeyNameError);
        }
        Ok(Self { text: text.into(), znode: utf8_percent_encode(text, ESCAPED).to_string().into() })
    }
}

/// Quoted and escaped, since a key comes from a client.
impl fmt::Display for KeyName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.text, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_within_the_limit_has_a_znode_of_its_own() {
        let znode = |text: &str| text.parse::<KeyName>().map(|it| it.znode().to_owned());
        assert_eq!(znode("room:7-a_b").unwrap(), "room:7-a_b");
        assert_eq!(znode("../a@%2F 🦀").unwrap(), "%2E%2E%2Fa%40%252F%20%F0%9F%A6%80");
        assert!(znode(&"x".repeat(255)).is_ok());
        assert!(znode("").is_err() && znode(&"x".repeat(256)).is_err());
        assert!(KeyName::from_bytes(b"\xff").is_err());
    }
}
