//! HAProxy with `balance leastconn` in front of our servers.

use std::time::Duration;

use bytes::BytesMut;
use zklb_client::Address;
use zklb_localzk::free_port;
use zklb_testkit::{Program, WorkServer, hello};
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
