//! Stock clients that are unequally busy, and servers that are unequally quick.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::sleep;

use super::{current_python, python};
use crate::system::process::Process;
use crate::tools::program::Program;
use crate::wait::eventually_eq;

/// A grpcio server whose calls take a set time.
#[derive(Clone, Copy)]
pub struct Worker {
    /// How long a call takes. With 0, every call fails.
    pub milliseconds: u32,
    /// How many calls it serves at once.
    pub at_once: u32,
    /// When it asks a client to reconnect, if ever.
    pub maximum_age: Option<Duration>,
}

impl Worker {
    /// One whose calls never wait for each other.
    pub fn taking(milliseconds: u32) -> Self {
        Self { milliseconds, at_once: 1000, maximum_age: None }
    }

    /// Starts it on `port`, and waits until it serves.
    pub async fn start(self, port: u16) -> Program {
        let mut command = python("work/worker.py");
        command.args([port.into(), self.milliseconds, self.at_once].map(|it| it.to_string()));
        command.args(self.maximum_age.map(|age| age.as_millis().to_string()));
        Program::spawn(port, &mut command).await
    }
}

/// One call that has ended.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// The number of its client.
    pub client: usize,
    /// The port of the server that has answered it, or 0 if it has failed.
    pub server: u16,
    /// How long its client has waited.
    pub took: Duration,
}

/// Connections that each make calls at a rate of their own.
pub struct Callers {
    rates: Vec<u32>,
    process: Process,
}

impl Callers {
    /// Dials `port` once for each of `rates`, with the `library` grpcio or asyncpg.
    pub fn start(library: &str, port: u16, rates: &[u32]) -> Self {
        let mut command = current_python("work/callers.py");
        command.arg(library).arg(port.to_string()).args(rates.iter().map(u32::to_string));
        Self { rates: rates.into(), process: Process::spawn(&mut command) }
    }

    /// All the calls so far.
    pub fn calls(&self) -> Vec<Call> {
        let call = |line: &str| {
            let ["call", client, server, micros] = Vec::from_iter(line.split(' '))[..] else {
                return None;
            };
            let took = Duration::from_micros(micros.parse().ok()?);
            Some(Call { client: client.parse().ok()?, server: server.parse().ok()?, took })
        };
        self.process.stdout().lines().filter_map(call).collect()
    }

    /// The calls that end within the next `time`.
    pub async fn calls_within(&self, time: Duration) -> Vec<Call> {
        let before = self.calls().len();
        sleep(time).await;
        self.calls().split_off(before)
    }

    /// For each of `ports`, the calls a second of the clients that it has answered last.
    pub fn rates(&self, ports: &[u16]) -> Vec<u32> {
        let servers =
            HashMap::<_, _>::from_iter(self.calls().iter().map(|it| (it.client, it.server)));
        let rate = |port| {
            servers.iter().filter(|(_, it)| *it == port).map(|(it, _)| self.rates[*it]).sum()
        };
        ports.iter().map(rate).collect()
    }

    /// Waits until each has been answered by one of `ports`.
    pub async fn arrive(&self, ports: &[u16]) {
        let arrived = async || self.rates(ports).iter().sum::<u32>();
        eventually_eq("the calls a second", self.rates.iter().sum::<u32>(), arrived).await;
    }

    /// Lets the calls end, and returns how many of all have failed.
    pub async fn finish(&mut self) -> usize {
        assert!(self.process.exit().await.success());
        self.calls().iter().filter(|call| call.server == 0).count()
    }
}
