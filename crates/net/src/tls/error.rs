use std::path::PathBuf;

/// Why TLS files cannot be used. It quotes nothing from them.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TlsError {
    /// A file is missing, or does not hold what it should.
    #[error("the {role} {path:?} {problem}")]
    #[non_exhaustive]
    File {
        /// What the file is for, such as "private key".
        role: &'static str,
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// A file's contents were given in place of its name.
    #[error("the {0} must be the name of a file, not what the file holds")]
    NotAPath(&'static str),
    /// No certificate can be for this name.
    #[error("{0:?} is neither an IP address nor a name that a certificate can have")]
    ServerName(String),
    /// The TLS library refuses the settings.
    #[error("cannot set TLS up: {0}")]
    Setup(String),
}

impl TlsError {
    pub(crate) fn setup(cause: impl ToString) -> Self {
        Self::Setup(cause.to_string())
    }
}
