//! The stock server programs. Each tells its clients its port.

use std::time::Duration;

use super::{current_python, python};
use crate::system::process::Process;
use crate::tools::program::Program;

/// A server program that knows nothing of zklb.
#[derive(Clone, Copy)]
pub enum StockServer {
    /// Python's grpcio.
    Grpcio,
    /// Python's grpcio, with a maximum connection age.
    GrpcioWithMaxAge(Duration),
    /// Python's websockets.
    Websockets,
    /// Python's websockets, with a pause of 200 ms before each reply.
    SlowWebsockets,
    /// A current version of Python's websockets, with no answer of its own to plain HTTP.
    CurrentWebsockets,
    /// Python's Socket.IO, on aiohttp.
    SocketIo,
    /// The MQTT broker.
    Mosquitto,
}

impl StockServer {
    /// Starts one on `port`, and waits until it serves.
    pub async fn start(self, port: u16) -> Program {
        let script = |name| {
            let mut command = python(name);
            command.arg(port.to_string());
            command
        };
        match self {
            Self::Grpcio => Program::spawn(port, &mut script("grpc/server.py")).await,
            Self::GrpcioWithMaxAge(age) => {
                let age = age.as_millis().to_string();
                Program::spawn(port, script("grpc/server.py").arg(age)).await
            }
            Self::Websockets => Program::spawn(port, &mut script("websocket/server.py")).await,
            Self::SlowWebsockets => {
                Program::spawn(port, &mut script("websocket/slow_server.py")).await
            }
            Self::CurrentWebsockets => {
                Program::spawn(
                    port,
                    current_python("websocket/slow_server.py").arg(port.to_string()),
                )
                .await
            }
            Self::SocketIo => {
                Program::spawn(port, &mut script("websocket/socketio_server.py")).await
            }
            Self::Mosquitto => {
                // After any reconnect paho sends its whole backlog at once, and mosquitto would discard all but 20.
                let config =
                    "listener PORT 127.0.0.1\nallow_anonymous true\nmax_inflight_messages 0";
                let broker = Program::start(port, "/usr/sbin/mosquitto -c config", config).await;
                let to = format!("-h 127.0.0.1 -p {port} -t broker");
                Process::run(&format!("mosquitto_pub {to} -q 1 --retain -m {port}")).await;
                broker
            }
        }
    }
}
