//! Why a TLS connection failed, in words that say whose certificate is at fault and how.

use std::io::{self, ErrorKind};
use std::time::{Duration, SystemTime};

use rustls::pki_types::UnixTime;
use rustls::{AlertDescription as Alert, CertificateError, Error, InvalidMessage};

/// A TLS failure. In its message, "it" is the peer.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Fault(String);

pub(crate) fn fault(cause: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, Fault(cause.into()))
}

/// Whether `error` came from TLS, rather than from the connection under it.
pub fn is_tls_fault(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|inner| inner.is::<Fault>())
}

/// Rewrites an error of rustls in plain words, and leaves other errors alone. `anonymous` is set on a client that has
/// no certificate.
pub(crate) fn explain(error: io::Error, anonymous: bool) -> io::Error {
    fault(match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        None => return error,
        Some(Error::InvalidCertificate(error)) => {
            format!("its certificate {}", describe_their_certificate(error))
        }
        Some(Error::NoCertificatesPresented) => "it has no client certificate".into(),
        // Java sends `BadCertificate` where others send `CertificateRequired`.
        Some(Error::AlertReceived(Alert::CertificateRequired | Alert::BadCertificate))
            if anonymous =>
        {
            "it requires a client certificate, and we have none".into()
        }
        Some(Error::AlertReceived(alert)) => describe_alert(*alert),
        Some(Error::InvalidMessage(
            InvalidMessage::InvalidContentType | InvalidMessage::UnknownProtocolVersion,
        )) => "it does not speak TLS".into(),
        Some(other) => format!("TLS failed: {other}"),
    })
}

fn describe_their_certificate(error: &CertificateError) -> String {
    match error {
        CertificateError::ExpiredContext { not_after, .. } => {
            format!("expired at {}", date(*not_after))
        }
        CertificateError::NotValidYetContext { not_before, .. } => {
            format!("is not valid before {}", date(*not_before))
        }
        // `BadSignature` means that another CA of the same name issued it.
        CertificateError::UnknownIssuer | CertificateError::BadSignature => {
            "is not from a CA that we trust".into()
        }
        CertificateError::Revoked => "has been revoked".into(),
        CertificateError::NotValidForNameContext { expected, presented } => {
            let names = presented
                .iter()
                .take(3)
                .flat_map(|name| name.split(['(', ')', '"']).rfind(|part| !part.is_empty()));
            let names: String = Vec::from_iter(names)
                .join(", ")
                .chars()
                .take(200)
                .flat_map(char::escape_debug)
                .collect();
            match names.as_str() {
                "" => format!("is not for {}: it has no subjectAltName", expected.to_str()),
                names => format!("is not for {}, only for {names}", expected.to_str()),
            }
        }
        CertificateError::InvalidPurposeContext { .. } => {
            "has the wrong extendedKeyUsage for its side".into()
        }
        CertificateError::Other(other) if let Some(error) = other.0.downcast_ref() => {
            describe_unusable(error)
        }
        other => format!("is not valid: {other}"),
    }
}

/// Describes a certificate that cannot be used. The first two faults are what `openssl req -x509` and
/// `openssl x509 -req` produce by default.
pub(crate) fn describe_unusable(error: &webpki::Error) -> String {
    match error {
        webpki::Error::CaUsedAsEndEntity => {
            "is a CA's own; make one with basicConstraints=critical,CA:FALSE".into()
        }
        webpki::Error::UnsupportedCertVersion => {
            "is of X.509 version 1; make one with a subjectAltName".into()
        }
        other => format!("is not valid: {other}"),
    }
}

fn describe_alert(alert: Alert) -> String {
    match alert {
        Alert::CertificateRequired => "it does not take our certificate".into(),
        Alert::CertificateExpired => {
            "it says that our certificate has expired, or is not yet valid".into()
        }
        Alert::CertificateRevoked => "it says that our certificate has been revoked".into(),
        Alert::UnknownCA | Alert::DecryptError => {
            "it does not trust the CA of our certificate".into()
        }
        Alert::BadCertificate | Alert::CertificateUnknown | Alert::UnsupportedCertificate => {
            "it rejects our certificate".into()
        }
        other => format!("it ended TLS with the alert {other:?}"),
    }
}

pub(crate) fn date(time: UnixTime) -> impl std::fmt::Display {
    // A certificate cannot name a year past 9999, which is as far as this formats.
    humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_secs(time.as_secs()))
}
