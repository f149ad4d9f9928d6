//! ACLs and passwords, which zklb must be able to name. The model enforces none, and refuses to sign anyone in.

use std::fmt;
use std::ops::BitOr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Permission(u8);

impl Permission {
    pub const NONE: Self = Self(0);
    pub const READ: Self = Self(1);
    pub const WRITE: Self = Self(2);
    pub const CREATE: Self = Self(4);
    pub const DELETE: Self = Self(8);
    pub const ADMIN: Self = Self(16);
    pub const ALL: Self = Self(31);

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
        self.0.fmt(f)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AuthId(String, String);

impl AuthId {
    pub fn new(scheme: &str, id: &str) -> Self {
        Self(scheme.into(), id.into())
    }

    pub fn anyone() -> Self {
        Self::new("world", "anyone")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Acl(Permission, AuthId);

impl Acl {
    pub fn new(permission: Permission, id: AuthId) -> Self {
        Self(permission, id)
    }

    pub fn permission(&self) -> Permission {
        self.0
    }

    pub fn auth_id(&self) -> &AuthId {
        &self.1
    }

    pub fn scheme(&self) -> &str {
        &self.1.0
    }

    pub fn id(&self) -> &str {
        &self.1.1
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Acls<'a>(pub &'a [Acl]);

impl Acls<'static> {
    pub const fn anyone_all() -> Self {
        Self(&[])
    }
}

impl<'a> From<&'a [Acl]> for Acls<'a> {
    fn from(acls: &'a [Acl]) -> Self {
        Self(acls)
    }
}

pub struct SaslOptions;

impl SaslOptions {
    pub fn digest_md5(_user: String, _password: String) -> Self {
        Self
    }
}
