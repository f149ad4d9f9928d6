//! Active health checks of a program.
//!
//! A [`Check`] has the settings. [`probe`] makes one check, [`tracker`] decides from a series of them whether the
//! program is up, and [`checker`] runs the two for a server. A check that this machine cannot make, for lack of
//! descriptors, ports or a name server, leaves the health as it was.

pub(crate) mod checker;
mod command;
mod database;
mod error;
mod exchange;
mod http;
mod lag;
mod mismatch;
mod mqtt;
pub(crate) mod probe;
mod tracker;
mod url;
mod work_metric;

use std::fmt;
use std::num::NonZeroU32;
use std::time::Duration;

use bytes::Bytes;
use zklb_registry::settings::{
    CHECK_FAILURES, CHECK_INTERVAL, CHECK_INTERVALS, CHECK_PASSES, CHECK_TIMEOUT,
};

pub use self::database::DatabaseCheck;
pub use self::url::CheckUrl;
use self::work_metric::WorkMetric;

/// A program's health check.
///
/// If the server has a [`stream_protocol`](zklb_server::Builder::stream_protocol), the default check speaks it: it asks
/// gRPC's health service, sends an MQTT CONNECT, or makes an HTTP request. Otherwise it is a check of
/// [the port](Self::tcp). A [database](Self::database) is logged in to, besides any other check.
#[derive(Clone, PartialEq, Eq)]
#[must_use]
pub struct Check {
    method: Method,
    timeout: Duration,
    interval: Duration,
    failures: NonZeroU32,
    passes: NonZeroU32,
    on_down: OnDown,
    database: DatabaseCheck,
    work_metric: Option<WorkMetric>,
}

/// What one check does.
#[derive(Clone, PartialEq, Eq)]
enum Method {
    ByProtocol,
    Tcp,
    Exchange { send: Bytes, expect: Bytes },
    Http(CheckUrl),
    Command(String),
}

/// What becomes of the open streams when a program goes down.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnDown {
    /// They stay. While another server is up, those of gRPC and HTTP/2 are asked to move if that loses nothing.
    #[default]
    Keep,
    /// They are reset: by a forwarder itself, or by the listeners of an observed program.
    Close,
}

impl Default for Check {
    fn default() -> Self {
        Self {
            method: Method::ByProtocol,
            timeout: (CHECK_TIMEOUT.default)(),
            interval: (CHECK_INTERVAL.default)(),
            failures: (CHECK_FAILURES.default)(),
            passes: (CHECK_PASSES.default)(),
            on_down: OnDown::Keep,
            database: DatabaseCheck::default(),
            work_metric: None,
        }
    }
}

impl Check {
    /// Only asks the kernel whether the port is open. On Linux the program does not see that, and a frozen one passes.
    pub fn tcp(self) -> Self {
        Self { method: Method::Tcp, ..self }
    }

    /// Sends these bytes to the program. The check then passes only if the program answers.
    pub fn send(self, bytes: impl Into<Bytes>) -> Self {
        let (_, expect) = self.exchange();
        Self { method: Method::Exchange { send: bytes.into(), expect }, ..self }
    }

    /// Requires these bytes somewhere in the first 16 KiB that the program sends.
    pub fn expect(self, bytes: impl Into<Bytes>) -> Self {
        let (send, _) = self.exchange();
        Self { method: Method::Exchange { send, expect: bytes.into() }, ..self }
    }

    /// Requires a status from 200 to 399 for a GET of `url`. If that is on another port, the program's own must be
    /// open too.
    pub fn http(self, url: CheckUrl) -> Self {
        Self { method: Method::Http(url), ..self }
    }

    /// Requires that the program's port is open, and that `sh -c` runs `command` with the status 0. The command finds
    /// the program's address in `ZKLB_PROGRAM`, `ZKLB_PROGRAM_HOST` and `ZKLB_PROGRAM_PORT`.
    pub fn command(self, command: impl Into<String>) -> Self {
        Self { method: Method::Command(command.into()), ..self }
    }

    /// How it logs in, if the protocol is that of a database.
    pub fn database(self, database: DatabaseCheck) -> Self {
        Self { database, ..self }
    }

    /// Also reads the metric `name` from `url` every 2 s, as the program's own figure of
    /// [work](zklb_server::Balance::Work). A counter counts by its growth. A failure to read it does not fail the check.
    pub fn work_metric(self, name: impl Into<String>, url: CheckUrl) -> Self {
        Self { work_metric: Some(WorkMetric { name: name.into(), url }), ..self }
    }

    /// Fails if a file that it needs cannot be read.
    pub(crate) async fn validate(&self) -> Result<(), crate::Error> {
        let read = self.database.password().await.map(drop);
        read.map_err(|cause| crate::Error::PasswordFile("--check-password-file", cause))
    }

    /// What becomes of the open streams when the program goes down. By default they stay.
    pub fn on_down(self, on_down: OnDown) -> Self {
        Self { on_down, ..self }
    }

    /// How long one check may take. The default is 1 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The pause between checks, from 10 ms up. The default is 1 s.
    pub fn interval(self, interval: Duration) -> Self {
        Self { interval: interval.clamp(*CHECK_INTERVALS.start(), *CHECK_INTERVALS.end()), ..self }
    }

    /// How many checks in a row must fail for the program to be down. The default is 2.
    pub fn failures(self, failures: NonZeroU32) -> Self {
        Self { failures, ..self }
    }

    /// How many checks in a row must pass to bring back a program that has been up before. The default is 1. A program
    /// that keeps going down must also pass for longer each time, from 2 s to a minute.
    pub fn passes(self, passes: NonZeroU32) -> Self {
        Self { passes, ..self }
    }

    /// What the check sends and expects so far.
    fn exchange(&self) -> (Bytes, Bytes) {
        match &self.method {
            Method::Exchange { send, expect } => (send.clone(), expect.clone()),
            _ => (Bytes::new(), Bytes::new()),
        }
    }
}

/// Leaves out the method, which may hold a password.
impl fmt::Debug for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Check").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}
