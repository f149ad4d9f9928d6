//! Paths that ZooKeeper is sure to accept.

use std::fmt;
use std::str::FromStr;

use zklb_net::ParseError;

/// The absolute path of a znode. Parsing forgives a missing, doubled or trailing `/`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodePath(
    /// Empty for the root, so that joining is concatenation.
    String,
);

impl NodePath {
    /// The path as ZooKeeper takes it.
    pub fn as_str(&self) -> &str {
        if self.0.is_empty() { "/" } else { &self.0 }
    }

    /// `below`, taken as relative to this path.
    pub fn join(&self, below: &Self) -> Self {
        Self(format!("{}{}", self.0, below.0))
    }

    /// The path above this one. The root has none.
    pub fn parent(&self) -> Option<Self> {
        self.0.rsplit_once('/').map(|(parent, _)| Self(parent.into()))
    }

    /// The child of this path that is called `name`.
    pub fn child(&self, name: &str) -> Result<Self, ParseError> {
        let forbidden =
            |c: char| c.is_control() || matches!(c, '\u{e000}'..='\u{f8ff}' | '\u{fff0}'..);
        if matches!(name, "" | "." | "..") || name.contains('/') {
            Err(ParseError::new(name, "cannot be the name of a znode"))
        } else if name.contains(forbidden) {
            Err(ParseError::new(name, "has a character that ZooKeeper does not allow"))
        } else {
            Ok(Self(format!("{}/{name}", self.0)))
        }
    }
}

/// Whether `c` is ignored at the ends of a typed path.
pub(crate) fn is_padding(c: char) -> bool {
    c == '/' || c.is_whitespace()
}

impl FromStr for NodePath {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let text = text.trim_start().trim_end_matches(is_padding);
        let mut names = text.split('/').filter(|name| !name.is_empty());
        names.try_fold(Self::default(), |path, name| path.child(name))
    }
}

impl fmt::Display for NodePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stray_slashes_are_forgiven_and_what_zookeeper_refuses_is_not() {
        for (typed, path) in
            [("services/", "/services"), (" //a//é ", "/a/é"), ("/a / ", "/a"), ("/", "/")]
        {
            assert_eq!(typed.parse::<NodePath>().unwrap().as_str(), path);
        }
        for typed in ["/a/../b", "/a/.", "/a\nb", "/🦀"] {
            assert!(typed.parse::<NodePath>().is_err(), "{typed}");
        }
    }
}
