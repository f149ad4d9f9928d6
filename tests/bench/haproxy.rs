//! HAProxy with `balance leastconn` in front of our servers.

use std::io::Write;
use std::process::Command;
use std::time::Duration;

use bytes::BytesMut;
use tempfile::NamedTempFile;
use tokio::net::TcpStream;
use tokio_util::codec::Encoder;
use zklb_client::Address;
use zklb_localzk::free_port;
use zklb_testkit::{Process, WorkServer, eventually, hello};
use zklb_wire::{Ask, Codec, Frame};

pub struct HaProxy {
    pub address: Address,
    _process: Process,
    _config: NamedTempFile,
}

impl HaProxy {
    /// With no health checks, which cost it nothing.
    pub async fn plain(servers: &[WorkServer]) -> Self {
        Self::start(servers, "").await
    }

    /// Tuned for failover: protocol-level checks every 200 ms, and redispatch at once.
    pub async fn tuned(servers: &[WorkServer]) -> Self {
        let mut check = BytesMut::new();
        Codec::new(0)
            .encode(Frame::Hello(hello(Ask::COUNT, Duration::from_secs(1))), &mut check)
            .unwrap();
        let tuning = format!(
            "retries 3
             option redispatch 1
             option tcp-check
             tcp-check send-binary {check:x}
             tcp-check expect binary 05
             default-server check inter 200ms fall 2 on-marked-down shutdown-sessions"
        );
        Self::start(servers, &tuning).await
    }

    async fn start(servers: &[WorkServer], tuning: &str) -> Self {
        let (port, mut config) = (free_port().unwrap(), NamedTempFile::new().unwrap());
        let server =
            |server: &WorkServer| format!("server s{} {}\n", server.port, server.address());
        let servers: String = servers.iter().map(server).collect();
        write!(
            config,
            "global
               maxconn 4000
             listen sessions
               mode tcp
               bind 127.0.0.1:{port}
               balance leastconn
               timeout connect 1s
               timeout client 1h
               timeout server 1h
               {tuning}
               {servers}"
        )
        .unwrap();
        let process =
            Process::spawn(Command::new("/usr/sbin/haproxy").arg("-f").arg(config.path()));
        eventually("HAProxy", async || TcpStream::connect(("127.0.0.1", port)).await.is_ok()).await;
        Self {
            address: format!("127.0.0.1:{port}").parse().unwrap(),
            _process: process,
            _config: config,
        }
    }
}
