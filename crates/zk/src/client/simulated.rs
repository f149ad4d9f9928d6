//! The backend of a build with `--cfg zklb_sim`, where the simulation opens the connections.

use std::sync::OnceLock;

use super::error::Error;
use super::{Client, ConnectOptions, Reply};

static CONNECT: OnceLock<fn(ConnectOptions) -> Reply<'static, Client>> = OnceLock::new();

/// Makes `connect` the implementation of [`Client::connect`]. Only the first call counts.
pub fn set_backend(connect: fn(ConnectOptions) -> Reply<'static, Client>) {
    let _ = CONNECT.set(connect);
}

pub(super) async fn connect(options: ConnectOptions) -> Result<Client, Error> {
    CONNECT.get().ok_or(Error::Unreachable)?(options).await
}
