//! The entries of a znode's access control list.

use std::fmt;
use std::ops::BitOr;

/// A set of rights on a znode. It is displayed in the letters of ZooKeeper's shell, such as `cdrwa`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Permission(u8);

impl Permission {
    /// No right.
    pub const NONE: Self = Self(0);
    /// The right to read the data and to list the children.
    pub const READ: Self = Self(1);
    /// The right to set the data.
    pub const WRITE: Self = Self(2);
    /// The right to create children.
    pub const CREATE: Self = Self(4);
    /// The right to delete children.
    pub const DELETE: Self = Self(8);
    /// The right to change the ACL.
    pub const ADMIN: Self = Self(16);
    /// Every right.
    pub const ALL: Self = Self(31);

    pub(crate) const LETTERS: [(char, Self); 5] = [
        ('c', Self::CREATE),
        ('d', Self::DELETE),
        ('r', Self::READ),
        ('w', Self::WRITE),
        ('a', Self::ADMIN),
    ];

    /// Whether this set includes all of `other`.
    pub fn has(self, other: Self) -> bool {
        self | other == self
    }
}

impl BitOr for Permission {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl fmt::Display for Permission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut held = Self::LETTERS.iter().filter(|(_, right)| self.has(*right));
        held.try_for_each(|(letter, _)| letter.fmt(f))
    }
}

/// One entry of an ACL: an identity and its rights.
#[derive(Clone, PartialEq, Eq)]
pub struct Acl {
    /// The rights.
    pub permission: Permission,
    /// The kind of identity, such as `world`, `digest` or `sasl`.
    pub scheme: String,
    /// The identity within its scheme.
    pub id: String,
}

impl Acl {
    /// An entry that gives `permission` to the identity `scheme:id`.
    pub fn new(permission: Permission, scheme: &str, id: &str) -> Self {
        Self { permission, scheme: scheme.into(), id: id.into() }
    }

    /// An entry that gives `permission` to everyone.
    pub fn anyone(permission: Permission) -> Self {
        Self::new(permission, "world", "anyone")
    }
}

/// Leaves the id out, because the id of a digest user is a hash of its password.
impl fmt::Debug for Acl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:…:{}", self.scheme, self.permission)
    }
}
