use crate::settings::error::SettingsError;

/// Why a single read or write of the registry failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No node of the ensemble answered within a session timeout. A write may have taken effect.
    #[error("no ZooKeeper answers at {ensemble}")]
    #[non_exhaustive]
    Unreachable {
        /// The connect string.
        ensemble: String,
    },
    /// The ensemble will not take our password or certificate, or we will not take its certificate.
    #[error("no session with ZooKeeper at {ensemble}: {cause}")]
    #[non_exhaustive]
    Rejected {
        /// The connect string.
        ensemble: String,
        /// Whose password or certificate was refused, and why.
        cause: String,
    },
    /// ZooKeeper answered with an error, such as a missing permission.
    #[error("ZooKeeper refuses {path}: {cause}")]
    #[non_exhaustive]
    Refused {
        /// The znode.
        path: String,
        /// What ZooKeeper said.
        cause: String,
    },
    /// The settings are not valid, or would not be after the edit. Nothing was written.
    #[error("bad settings in {path}: {cause}")]
    #[non_exhaustive]
    Settings {
        /// The znode.
        path: String,
        /// What is wrong.
        cause: SettingsError,
    },
}
