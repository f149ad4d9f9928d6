//! Stock servers and clients of gRPC, WebSocket and MQTT, and fleets of them. The programs are in `tests/grpc`,
//! `tests/http2`, `tests/websocket`, `tests/mqtt` and `tests/work`.

mod clients;
mod fleet;
mod servers;
pub mod tonic_client;
mod tonic_server;
mod work;

pub use clients::Clients;
pub use fleet::Fleet;
pub use servers::StockServer;
pub use tonic_server::{route as answer_grpc_call, serve_tonic};
pub use work::{Call, Callers, Worker};

use std::process::Command;

use crate::tools::compiled::source;
use crate::tools::python_module::PythonModule;

/// A command that runs `script` of `tests`, with the current libraries that `scripts/test` installs in the target
/// folder.
pub(crate) fn current_python(script: &str) -> Command {
    let mut python = Command::new(PythonModule::interpreter());
    python.arg(source(script));
    python
}

/// A command that runs `script` of `tests`, with the interpreter that sees Debian's packages.
fn python(script: &str) -> Command {
    let mut python = Command::new("/usr/bin/python3");
    python.arg(source(script));
    python
}
