//! One PEM file, as it was when it was read.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustls::pki_types::pem::{PemObject, SectionKind};
use zklb_log::warn;

use super::error::TlsError;

/// The largest file. A bundle of every public CA is about a twentieth of this.
const MAX_BYTES: u64 = 4 << 20;

pub(crate) const UNPARSABLE: &str = "cannot be parsed as a certificate";

pub(crate) struct Pem<'a> {
    role: &'static str,
    path: &'a Path,
    pub(crate) sections: Vec<Section>,
}

/// What lies between a BEGIN line and its END line.
pub(crate) struct Section {
    pub(crate) line: usize,
    label: Option<String>,
    base64: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A certificate. OpenSSL's trust settings may follow its DER.
    Certificate,
    RevocationList,
    Key,
    /// The curve, which `openssl ecparam` writes before a key that names it too.
    KeyParameters,
    /// An END line with no BEGIN line before it.
    MissingBegin,
    Other,
}

/// A warning about a section that is not used, in a file that works without it.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Warning {
    role: &'static str,
    path: PathBuf,
    pub(crate) line: usize,
    pub(crate) problem: String,
}

impl<'a> Pem<'a> {
    pub(crate) fn read(role: &'static str, path: &'a Path) -> Result<Self, TlsError> {
        // If the path is really a file's contents, the error for a missing file would put a key in the log. The second
        // pattern is the first in Base64.
        if ["-----BEGIN", "LS0tLS1CRUdJT"].iter().any(|pem| path.to_string_lossy().contains(pem)) {
            return Err(TlsError::NotAPath(role));
        }
        let mut pem = Self { role, path, sections: Vec::new() };
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes));
        if read.map_err(|cause| pem.fault(format!("cannot be read: {cause}")))? as u64 == MAX_BYTES
        {
            return Err(pem.fault("is too large; the limit is 4 MiB"));
        }
        // Editors add byte order marks, which `cat` carries into the middle.
        let text = String::from_utf8_lossy(&bytes).replace('\u{feff}', "");
        // A binary part is in no section and would be skipped silently, though it may be a revocation list.
        if text.contains('\0') {
            return Err(pem.fault("is not PEM text throughout; convert DER or PKCS#12 with openssl, and save UTF-16 as UTF-8"));
        }
        if !text.contains("-----BEGIN") {
            return Err(pem.fault("is not PEM text, which has a line that starts with -----BEGIN"));
        }
        pem.sections = sections(&text).map_err(|line| pem.damaged(line))?;
        Ok(pem)
    }

    /// The DER in one of its sections.
    pub(crate) fn decode(&self, section: &Section) -> Result<Vec<u8>, TlsError> {
        // The section is relabelled, because rustls's parser knows few labels. That parser decodes keys in constant
        // time. Its errors quote the file, so they are not passed on.
        let text = armor("PRIVATE KEY", &section.base64);
        let decoded = <(SectionKind, Vec<u8>)>::from_pem_slice(text.as_bytes());
        decoded.map(|(_, der)| der).map_err(|_| self.damaged(section.line))
    }

    /// The warning for a section that is not used because of `problem`, or because it has no BEGIN line.
    pub(crate) fn unused(&self, section: &Section, problem: &str) -> Warning {
        let problem =
            if section.kind() == Kind::MissingBegin { "has no BEGIN line" } else { problem };
        Warning {
            role: self.role,
            path: self.path.into(),
            line: section.line,
            problem: problem.into(),
        }
    }

    pub(crate) fn damaged(&self, line: usize) -> TlsError {
        self.fault(format!("has a section that is damaged or cut short, at line {line}"))
    }

    pub(crate) fn fault(&self, problem: impl Display) -> TlsError {
        TlsError::File { role: self.role, path: self.path.into(), problem: problem.to_string() }
    }
}

impl Section {
    pub(crate) fn kind(&self) -> Kind {
        match self.label.as_deref() {
            Some("CERTIFICATE" | "X509 CERTIFICATE" | "TRUSTED CERTIFICATE") => Kind::Certificate,
            Some("X509 CRL") => Kind::RevocationList,
            Some("PRIVATE KEY" | "RSA PRIVATE KEY" | "EC PRIVATE KEY") => Kind::Key,
            Some("EC PARAMETERS") => Kind::KeyParameters,
            Some(_) => Kind::Other,
            None => Kind::MissingBegin,
        }
    }

    pub(crate) fn is_encrypted(&self) -> bool {
        self.label.as_deref() == Some("ENCRYPTED PRIVATE KEY") || self.base64.contains(",ENCRYPTED")
    }

    pub(crate) fn is_copy_of(&self, other: &Self) -> bool {
        self.label == other.label && self.base64 == other.base64
    }

    /// This section alone, as PEM.
    pub(crate) fn text(&self) -> String {
        armor(self.label.as_deref().unwrap_or_default(), &self.base64)
    }
}

impl Warning {
    pub(crate) fn log(&self) {
        let Self { role, path, line, problem } = self;
        warn!("the {role} {path:?}, at line {line}, has a section of no use: it {problem}");
    }
}

/// Splits `text` into all its sections, whereas rustls's parser would skip those that it does not know. The error is
/// the line of a section that does not end.
fn sections(text: &str) -> Result<Vec<Section>, usize> {
    let mut sections = Vec::new();
    let mut open = None::<Section>;
    // `cat` joins the last line of a file with no final line ending to the next file's first.
    let text = text.replace("----------BEGIN ", "-----\r-----BEGIN ");
    // Lines are trimmed, because PEM that comes out of YAML may be indented.
    let lines = (1..)
        .zip(text.lines())
        .flat_map(|(number, line)| line.split('\r').map(move |part| (number, part.trim())));
    for (line, content) in lines {
        let label = |start| Some(content.strip_prefix(start)?.split_once("-----")?.0);
        match (open.take(), label("-----BEGIN "), label("-----END ")) {
            (None, Some(label), _) => {
                open = Some(Section { line, label: Some(label.into()), base64: String::new() });
            }
            (None, _, Some(_)) => {
                sections.push(Section { line, label: None, base64: String::new() })
            }
            (None, ..) if content.starts_with("-----BEGIN ") => return Err(line),
            (None, ..) => {}
            (Some(mut section), None, None) => {
                section.base64.push_str(content);
                open = Some(section);
            }
            (Some(section), _, end) if end == section.label.as_deref() => sections.push(section),
            (Some(section), ..) => return Err(section.line),
        }
    }
    open.map_or(Ok(sections), |section| Err(section.line))
}

/// A certificate as plain PEM.
pub(crate) fn certificate_text(der: &[u8]) -> String {
    armor("CERTIFICATE", &STANDARD.encode(der))
}

fn armor(label: &str, base64: &str) -> String {
    format!("-----BEGIN {label}-----\n{base64}\n-----END {label}-----\n")
}
