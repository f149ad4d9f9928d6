//! Parsing ACLs in the syntax of ZooKeeper's shell.

use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use zklb_net::ParseError;

use crate::client::acl::{Acl, Permission};

/// Who may do what with a znode: `world:anyone:r,sasl:ops:cdrwa`, or `none`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grants(pub(crate) Vec<Acl>);

impl FromStr for Grants {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        if text.trim().eq_ignore_ascii_case("none") {
            return Ok(Self(Vec::new()));
        }
        // An `x509` name has commas of its own, so an entry ends only where it has its rights.
        let mut grants = Vec::new();
        let mut entry = String::new();
        for piece in text.split_inclusive(',') {
            entry += piece;
            if let Some(grant) = grant(&entry) {
                grants.push(grant);
                entry.clear();
            }
        }
        if grants.is_empty() || !entry.trim().is_empty() {
            let scheme = entry.split(':').next().unwrap_or_default().trim();
            let problem = match scheme {
                "digest" => {
                    "needs user:hash:rights, with the Base64 of the SHA-1 of user:password as the hash"
                }
                _ => "does not start an entry such as world:anyone:r or sasl:ops:cdrwa",
            };
            // Only a known scheme is quoted in the error, because any other word may be a password.
            let is_scheme = ["", "world", "auth", "digest", "ip", "sasl", "x509"].contains(&scheme);
            return Err(ParseError::new(if is_scheme { scheme } else { "…" }, problem));
        }
        Ok(Self(grants))
    }
}

fn grant(entry: &str) -> Option<Acl> {
    let (who, letters) = entry.trim_end_matches(',').trim().rsplit_once(':')?;
    let (scheme, id) = who.split_once(':')?;
    let add = |all: Permission, letter: char| {
        let (_, one) =
            Permission::LETTERS.iter().find(|(known, _)| known.eq_ignore_ascii_case(&letter))?;
        Some(all | *one)
    };
    let permission = letters.chars().try_fold(Permission::NONE, add)?;
    let is_valid = match scheme {
        "world" => id == "anyone",
        "x509" => !id.is_empty() && !id.contains(':'),
        _ if id.contains(',') => false,
        // A password after the name would be stored for others to read.
        "sasl" => !id.contains(':'),
        "digest" => id.split_once(':').is_some_and(|(_, hash)| is_hash(hash)),
        _ => !scheme.is_empty() && scheme.chars().all(|c| c.is_ascii_alphanumeric()),
    };
    // ZooKeeper ignores the id of `auth`, where people often write `user:password`.
    let id = if scheme == "auth" { "" } else { id };
    (is_valid && !letters.is_empty()).then(|| Acl::new(permission, scheme, id))
}

/// Whether `text` looks like a digest hash. A password typed in its place would grant nothing, and would be stored for
/// others to read.
fn is_hash(text: &str) -> bool {
    STANDARD.decode(text).is_ok_and(|hash| hash.len() >= 20)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reads_what_zookeepers_shell_takes() {
        let typed = " world:anyone:R, digest:ops:a+b/cAAAAAAAAAAAAAAAAAAAAAA=:cdrwa,x509:CN=a,O=b:rw,ip:fd00::/8:r,auth::c,\r\n";
        let Grants(read) = typed.parse().unwrap();
        let read = read.iter().map(|acl| format!("{} {} {}", acl.scheme, acl.id, acl.permission));
        let expected = [
            "world anyone r",
            "digest ops:a+b/cAAAAAAAAAAAAAAAAAAAAAA= cdrwa",
            "x509 CN=a,O=b rw",
            "ip fd00::/8 r",
            "auth  c",
        ];
        assert_eq!(Vec::from_iter(read), expected);
        assert_eq!("None".parse(), Ok(Grants(Vec::new())));
    }

    #[test]
    fn a_slip_in_one_entry_never_makes_it_part_of_the_next() {
        for typed in [
            "",
            "read",
            "world:anyone",
            "world:all:r",
            "sasl:a:rx,sasl:b:r",
            "digest:ops:r",
            "sasl:ops:password:r",
            "digest:ops:password:r",
            "ip:10.0.0.1:x,sasl:b:r",
            "x509:CN=a,sasl:b:r",
        ] {
            assert!(typed.parse::<Grants>().is_err(), "{typed}");
        }
    }
}
