//! HAProxy with `balance leastconn` in front of our servers.

use std::fs;
use std::time::Duration;

use bytes::BytesMut;
use zklb_client::Address;
use zklb_localzk::free_port;
use zklb_testkit::{Pki, Program, WorkServer, hello};
use zklb_wire::{Ask, Frame};

use crate::network::{far_host, round_trip};

pub struct HaProxy {
    pub address: Address,
    _process: Program,
}

impl HaProxy {
    /// Starts HAProxy with no health checks, so that it spends nothing on them.
    pub async fn plain(servers: &[WorkServer]) -> Self {
        Self::start(servers, "").await
    }

    /// Tuned for failover: protocol-level checks every 200 ms, and both redispatch and marking down at the first
    /// refused connection.
    pub async fn tuned(servers: &[WorkServer]) -> Self {
        let mut check = BytesMut::new();
        Frame::from(hello(Ask::COUNT, Duration::from_secs(1))).encode(&mut check);
        // A check takes two round trips.
        let patience = 200 + 2 * round_trip().as_millis();
        let tuning = format!(
            "retries 3
             option redispatch 1
             option tcp-check
             tcp-check send-binary {check:x}
             tcp-check expect binary 05
             timeout check {patience}ms
             default-server check inter {patience}ms fall 2 on-marked-down shutdown-sessions
             default-server observe layer4 error-limit 1 on-error mark-down"
        );
        Self::start(servers, &tuning).await
    }

    async fn start(servers: &[WorkServer], tuning: &str) -> Self {
        let process = run(servers.iter().map(|server| server.port), "maxconn 9000", tuning).await;
        Self { address: process.address().parse().unwrap(), _process: process }
    }
}

/// Starts HAProxy in front of `ports`, with more lines for its two sections.
pub async fn run(ports: impl IntoIterator<Item = u16>, global: &str, listen: &str) -> Program {
    run_bound(ports, global, "", listen).await
}

/// Starts HAProxy beside the clients and another beside each of `ports`, with mutual TLS between them. The sessions of
/// TLS are resumed.
pub async fn with_tls_between(ports: &[u16], pki: &Pki) -> (Program, Vec<Program>) {
    let bind = tls_options(pki, "server");
    let mut terminators = Vec::new();
    for port in ports {
        let program = format!("server program 127.0.0.1:{port}");
        terminators.push(run_bound([], "maxconn 4000", &bind, &program).await);
    }
    let servers = format!("default-server {}", tls_options(pki, "client"));
    (run(terminators.iter().map(|it| it.port), "maxconn 4000", &servers).await, terminators)
}

/// The options of a `bind` or a `server` line for mutual TLS, with the certificate of `name`.
pub fn tls_options(pki: &Pki, name: &str) -> String {
    let both = pki.path(&format!("{name}.pem"));
    fs::write(&both, pki.read(&format!("{name}.crt")) + &pki.read(&format!("{name}.key"))).unwrap();
    format!("ssl crt {} ca-file {} verify required", both.display(), pki.path("ca.crt").display())
}

/// Starts HAProxy in front of `ports`, with more lines for its two sections and with options for its `bind`.
pub async fn run_bound(
    ports: impl IntoIterator<Item = u16>,
    global: &str,
    bind: &str,
    listen: &str,
) -> Program {
    let servers = String::from_iter(
        ports.into_iter().map(|port| format!("server s{port} {}:{port}\n", far_host())),
    );
    let config = format!(
        "global
           {global}
         listen sessions
           mode tcp
           bind 127.0.0.1:PORT {bind}
           balance leastconn
           timeout connect 1s
           timeout client 1h
           timeout server 1h
           {listen}
           {servers}"
    );
    Program::start(free_port().unwrap(), "/usr/sbin/haproxy -f config", config.trim_end()).await
}
