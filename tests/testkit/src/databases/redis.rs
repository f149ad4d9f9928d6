//! Debian's Redis, as a primary or as a replica.

use rustix::process::Signal;
use zklb_localzk::free_port;

use super::RedisClient;
use crate::tools::program::Program;
use crate::wait::eventually;

const CONFIG: &str = "bind 127.0.0.1 127.0.0.2\nport PORT\nsave \"\"\ntcp-backlog 4096\nrepl-diskless-sync-delay 0\n";

/// A server on 127.0.0.1 and 127.0.0.2.
pub struct Redis {
    /// Its port.
    pub port: u16,
    config: String,
    program: Program,
}

impl Redis {
    /// Starts an empty primary, with more lines of `config`.
    pub async fn primary(config: &str) -> Self {
        let port = free_port().unwrap();
        let config = format!("{CONFIG}{config}");
        Self { port, program: Program::start(port, "redis-server config", &config).await, config }
    }

    /// Starts a replica of this server, and waits until it has its copy.
    pub async fn replica(&self) -> Self {
        let replica =
            Self::primary(&format!("{}\nreplicaof 127.0.0.1 {}", self.config, self.port)).await;
        replica.program.prints("Finished with success").await;
        replica
    }

    /// Starts a Sentinel that watches this primary under the name `cache`, and waits until it knows a replica.
    pub async fn sentinel(&self) -> Program {
        let config =
            format!("bind 127.0.0.1\nport PORT\nsentinel monitor cache 127.0.0.1 {} 1", self.port);
        let sentinel =
            Program::start(free_port().unwrap(), "redis-server config --sentinel", &config).await;
        let mut client = RedisClient::connect(sentinel.port).await;
        eventually("a Sentinel's replica", async || {
            client.call("SENTINEL REPLICAS cache").await.contains("master-link-status ok")
        })
        .await;
        sentinel
    }

    /// Stops it by `signal`.
    pub async fn stop(&mut self, signal: Signal) {
        self.program.signal(signal);
        self.program.exit().await;
    }

    /// Starts it again, with no data.
    pub async fn start(&mut self) {
        self.program = Program::start(self.port, "redis-server config", &self.config).await;
    }

    /// Runs `command` on a connection of its own.
    pub async fn run(&self, command: &str) -> String {
        RedisClient::connect(self.port).await.call(command).await
    }
}
