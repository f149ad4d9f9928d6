//! Reading the trust settings that `openssl x509 -trustout`, `-addtrust` and `-addreject` give a certificate. They
//! follow its DER, as a sequence with an optional list of trusted uses, an optional list `[0]` of rejected ones, and
//! other fields.

use der::asn1::AnyRef;
use der::{Decode, Reader, SliceReader, Tag, TagNumber, Tagged};

/// The object identifiers serverAuth, clientAuth and anyExtendedKeyUsage, in DER.
const SERVER_AUTH: &[u8] = &[0x2b, 6, 1, 5, 5, 7, 3, 1];
const CLIENT_AUTH: &[u8] = &[0x2b, 6, 1, 5, 5, 7, 3, 2];
const ANY_USE: &[u8] = &[0x55, 0x1d, 0x25, 0];

/// Whose certificates a CA is to vouch for.
#[derive(Clone, Copy)]
pub(crate) enum Peers {
    Servers,
    Clients,
}

/// The certificate at the start of `der`, and the settings after it, which may be empty.
pub(crate) fn split(der: &[u8]) -> der::Result<(&[u8], &[u8])> {
    let mut reader = SliceReader::new(der)?;
    Ok((reader.tlv_bytes()?, reader.read_slice(reader.remaining_len())?))
}

/// Whether `settings` let a CA vouch for `peers`. As in OpenSSL, a rejection wins, and a list of trusted uses rejects
/// every other use.
pub(crate) fn allow(settings: &[u8], peers: Peers) -> der::Result<bool> {
    if settings.is_empty() {
        return Ok(true);
    }
    let usage = match peers {
        Peers::Servers => SERVER_AUTH,
        Peers::Clients => CLIENT_AUTH,
    };
    let has_usage = |list| {
        elements(list).map(|uses| uses.iter().any(|it| [usage, ANY_USE].contains(&it.value())))
    };
    for field in elements(AnyRef::from_der(settings)?)? {
        match field.tag() {
            Tag::Sequence if !has_usage(field)? => return Ok(false),
            Tag::ContextSpecific { number: TagNumber::N0, .. } if has_usage(field)? => {
                return Ok(false);
            }
            _ => {}
        }
    }
    Ok(true)
}

fn elements(list: AnyRef<'_>) -> der::Result<Vec<AnyRef<'_>>> {
    let mut reader = SliceReader::new(list.value())?;
    let mut elements = Vec::new();
    while !reader.is_finished() {
        elements.push(reader.decode()?);
    }
    Ok(elements)
}
