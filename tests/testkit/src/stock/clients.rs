//! A process of stock clients, and what it reports.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;

use super::{current_python, python};
use crate::product::cluster::spread;
use crate::system::process::{Process, binary};
use crate::tools::compiled::compiled;
use crate::tools::java::{grpc_java, jdk_client};
use crate::wait::eventually_eq;

/// Numbered clients in one process, which dial a port of loopback and work until its input ends. It prints:
///
/// | Line | When |
/// |---|---|
/// | `connected CLIENT PORT` | A new connection has reached the server program on that port. |
/// | `closed CLIENT CODE` | A connection has ended, if the library tells. |
/// | `failed CLIENT WHY` | A call, a publish or an attempt to connect has failed. |
/// | `succeeded COUNT` | It is about to exit. |
pub struct Clients {
    count: u32,
    process: Process,
}

impl Clients {
    /// Runs `command` with the arguments `port`, `count` and `more`.
    pub fn start(mut command: Command, port: u16, count: u32, more: &[&str]) -> Self {
        command.args([port.to_string(), count.to_string()]).args(more);
        Self { count, process: Process::spawn(&mut command) }
    }

    /// Channels of Python's grpcio.
    pub fn grpcio(port: u16, count: u32) -> Self {
        Self::start(current_python("grpc/client.py"), port, count, &[])
    }

    /// Channels of grpcio over TLS, which trust the CA in the file `ca`.
    pub fn grpcio_tls(port: u16, count: u32, ca: &Path) -> Self {
        Self::start(current_python("grpc/client.py"), port, count, &[ca.to_str().unwrap()])
    }

    /// Channels of grpc-java.
    pub fn grpc_java(port: u16, count: u32) -> Self {
        Self::start(grpc_java("Client.java"), port, count, &[])
    }

    /// Channels of grpc-go, or with `library` set to `http` connections of Go's own HTTP/2 client.
    pub fn go(port: u16, count: u32, library: &str) -> Self {
        let folder = compiled("grpc/client.go", |output| {
            let mut go = Command::new("go");
            go.args(["build", "-o"]).arg(output.join("client"));
            go.env("GO111MODULE", "off").env("GOPATH", "/usr/share/gocode");
            go
        });
        Self::start(Command::new(folder.join("client")), port, count, &[library])
    }

    /// Channels of tonic, whose `calls` are `mixed` or only `unary`.
    pub fn tonic(port: u16, count: u32, calls: &str) -> Self {
        Self::start(binary("tonic-channels"), port, count, &[calls])
    }

    /// HTTP/2 connections of Python's httpx, whose `calls` are `overlapping` or only `occasional`.
    pub fn httpx(port: u16, count: u32, calls: &str) -> Self {
        Self::start(python("http2/httpx_client.py"), port, count, &[calls])
    }

    /// HTTP/2 connections of the JDK's client, which needs TLS for that. It trusts the file `ca`.
    pub fn jdk(port: u16, count: u32, ca: &Path) -> Self {
        Self::start(jdk_client(), port, count, &[ca.to_str().unwrap()])
    }

    /// Clients of Python's websockets that await one slow reply after another.
    pub fn websocket_requests(port: u16, count: u32) -> Self {
        Self::start(python("websocket/requests_client.py"), port, count, &[])
    }

    /// Clients of paho that have wills, and publish numbered messages at QoS 2. Their `transport` is `tcp` or
    /// `websockets`.
    pub fn paho_devices(port: u16, count: u32, version: &str, transport: &str) -> Self {
        Self::start(python("mqtt/devices.py"), port, count, &[version, transport])
    }

    /// Clients of Python's websockets, which pause for 1 to 3 s before they reconnect.
    pub fn websockets(port: u16, count: u32) -> Self {
        Self::start(python("websocket/client.py"), port, count, &[])
    }

    /// Clients of Python's Socket.IO, on its default transports.
    pub fn socket_io(port: u16, count: u32) -> Self {
        Self::start(python("websocket/socketio_client.py"), port, count, &[])
    }

    /// Clients of paho, on MQTT of `version` 5 or 3.1.1.
    pub fn paho(port: u16, count: u32, version: &str) -> Self {
        Self::start(python("mqtt/client.py"), port, count, &[version])
    }

    /// What follows the client's number in each line of `kind`.
    fn events(&self, kind: &str) -> Vec<String> {
        let detail = |line: &str| Some(line.strip_prefix(kind)?[1..].split_once(' ')?.1.into());
        self.process.stdout().lines().filter_map(detail).collect()
    }

    /// How many connections have reached a server so far.
    pub fn connections(&self) -> usize {
        self.events("connected").len()
    }

    /// The code of each connection that has ended.
    pub fn close_codes(&self) -> Vec<u16> {
        self.events("closed").iter().map(|code| code.parse().unwrap()).collect()
    }

    /// The reason for each failure that the clients have reported.
    pub fn failures(&self) -> Vec<String> {
        self.events("failed")
    }

    /// How many clients are on the server program of each of `ports`.
    pub fn counts(&self, ports: &[u16]) -> Vec<u32> {
        let report = self.process.stdout();
        let mut servers = HashMap::<_, u16>::new();
        for line in report.lines() {
            match Vec::from_iter(line.split(' '))[..] {
                ["connected", client, port] => servers.insert(client, port.parse().unwrap()),
                ["closed", client, _] => servers.remove(client),
                _ => None,
            };
        }
        ports.iter().map(|port| servers.values().filter(|it| *it == port).count() as u32).collect()
    }

    /// Whether all the clients are on `ports`, and no port has over 2 more than another.
    pub fn is_level(&self, ports: &[u16]) -> bool {
        let counts = self.counts(ports);
        counts.iter().sum::<u32>() == self.count && spread(&counts) <= 2
    }

    /// Waits until they are [level](Self::is_level).
    pub async fn level(&self, ports: &[u16]) {
        let uneven = async || (!self.is_level(ports)).then(|| self.counts(ports));
        eventually_eq("the counts that are not level", None, uneven).await;
    }

    /// Waits until all have connected to one of `ports`.
    pub async fn arrive(&self, ports: &[u16]) {
        let arrived = async || self.counts(ports).iter().sum::<u32>();
        eventually_eq("the clients that have connected", self.count, arrived).await;
    }

    /// Tells the clients to finish their calls and exit. Returns how many calls or messages succeeded.
    pub async fn finish(&mut self) -> u32 {
        assert!(self.process.exit().await.success());
        let report = self.process.stdout();
        report.lines().find_map(|line| line.strip_prefix("succeeded ")).unwrap().parse().unwrap()
    }

    /// Like [`Self::finish`], and checks that the clients did some work and that none of it failed.
    pub async fn finish_unharmed(&mut self) {
        assert!(self.finish().await >= self.count);
        assert_eq!(self.failures(), [""; 0]);
    }
}
