//! `--control`.

use std::path::PathBuf;

#[derive(Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub(crate) struct ControlFlags {
    /// A Unix socket; a second process with the same one takes over this one's ports and streams
    #[arg(long, env = "ZKLB_CONTROL", value_name = "PATH")]
    pub(crate) control: Option<PathBuf>,
}
