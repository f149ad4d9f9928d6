//! `client-runner --listen`, as a test drives it.

use std::ops::{Deref, DerefMut};
use std::process::Command;

use tokio::net::TcpStream;
use zklb_localzk::free_port;

use crate::doubles::greeter::greeted;
use crate::system::process::{Process, binary};

/// A listener process.
pub struct ListenerProcess {
    /// Its port on loopback.
    pub port: u16,
    /// The process.
    pub process: Process,
}

impl ListenerProcess {
    /// Runs `command` on a free port, and waits until it listens.
    pub async fn start(mut command: Command) -> Self {
        let port = free_port().unwrap();
        let process = Process::spawn(command.args(["--listen", &port.to_string()]));
        process.logs("listening on").await;
        Self { port, process }
    }

    /// Starts one on a fixed list of servers.
    pub async fn fixed(servers: &str, flags: &str) -> Self {
        let mut command = binary("client-runner");
        command.args(["--servers", servers]).args(flags.split_whitespace());
        Self::start(command).await
    }

    /// Opens `count` streams to [`Greeter`](crate::Greeter)s, one by one. Each comes with its greeter's port.
    pub async fn open(&self, count: usize) -> Vec<(u16, TcpStream)> {
        let mut streams = Vec::new();
        for _ in 0..count {
            streams.push(greeted(self.port).await.unwrap());
        }
        streams
    }
}

impl Deref for ListenerProcess {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for ListenerProcess {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
