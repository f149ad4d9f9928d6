//! One PEM file, as it was when it was read.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use rustls::pki_types::pem::PemObject;

use super::error::TlsError;

/// A bundle of every public CA takes a twentieth of this.
const MAX_BYTES: u64 = 4 << 20;

pub(crate) struct Pem<'a> {
    role: &'static str,
    path: &'a Path,
    pub(crate) text: String,
}

impl<'a> Pem<'a> {
    pub(crate) fn read(role: &'static str, path: &'a Path) -> Result<Self, TlsError> {
        // The error for a missing file would put a key in the log. The second is the first in Base64.
        if ["-----BEGIN", "LS0tLS1CRUdJT"].iter().any(|pem| path.to_string_lossy().contains(pem)) {
            return Err(TlsError::NotAPath(role));
        }
        let (mut pem, mut bytes) = (Self { role, path, text: String::new() }, Vec::new());
        let read = File::open(path).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes));
        if read.map_err(|cause| pem.fault(format!("cannot be read: {cause}")))? as u64 == MAX_BYTES
        {
            return Err(pem.fault("is too large; the limit is 4 MiB"));
        }
        // Editors add byte order marks, which `cat` carries into the middle, and YAML indents.
        let text = String::from_utf8_lossy(&bytes).replace('\u{feff}', "");
        pem.text = text.lines().flat_map(|line| [line.trim(), "\n"]).collect();
        // The parser would pass over such a part in silence, though it may be a revocation list.
        if pem.text.contains('\0') {
            return Err(pem.fault("is not PEM text throughout; convert DER or PKCS#12 with openssl, and save UTF-16 as UTF-8"));
        }
        if !pem.text.contains("-----BEGIN") {
            return Err(pem.fault("is not PEM text, which has a line that starts with -----BEGIN"));
        }
        Ok(pem)
    }

    /// Its sections of one kind.
    pub(crate) fn all<T: PemObject>(&self) -> Result<Vec<T>, TlsError> {
        // The parser's own errors quote the file.
        let damaged = |_| self.fault("has a section that is damaged or cut short");
        T::pem_slice_iter(self.text.as_bytes()).collect::<Result<_, _>>().map_err(damaged)
    }

    pub(crate) fn fault(&self, problem: impl Display) -> TlsError {
        TlsError::File { role: self.role, path: self.path.into(), problem: problem.to_string() }
    }
}
