//! `--access-log`.

use std::path::PathBuf;

use crate::process::access_log::AccessLog;

#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub(crate) struct AccessLogFlags {
    /// Append a line of JSON for each connection that ends, or with - print it; SIGHUP opens the file again
    #[arg(long, env = "ZKLB_ACCESS_LOG", value_name = "FILE")]
    access_log: Option<PathBuf>,
}

impl AccessLogFlags {
    /// Keep the log until the last connection has ended.
    pub(crate) fn open(&self) -> anyhow::Result<Option<AccessLog>> {
        self.access_log.as_deref().map(AccessLog::open).transpose()
    }
}
