//! A plain TCP program in the test's own process. It speaks first, with its port, and then echoes:
//! at once, unless the first word is `slow`.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use zklb_localzk::free_port;
use zklb_net::sys::{Traffic, listen};

use crate::wait::{eventually_eq, in_time};

/// A program that serves until it is dropped.
pub struct Greeter {
    /// Its port on loopback.
    pub port: u16,
    /// Each connection holds a clone of this, so the number of clones tells the number of connections.
    open: Arc<()>,
    _task: AbortOnDropHandle<()>,
}

impl Greeter {
    /// Starts one on a free port.
    pub async fn start() -> Self {
        Self::on("127.0.0.1", free_port().unwrap()).await
    }

    /// Starts `count` greeters on free ports.
    pub async fn many(count: usize) -> Vec<Self> {
        let mut greeters = Vec::new();
        for _ in 0..count {
            greeters.push(Self::start().await);
        }
        greeters
    }

    /// Starts one at an address.
    pub async fn on(ip: &str, port: u16) -> Self {
        // In the usual small backlog a burst would lose handshakes, and a client that waits for the greeting would hang.
        let address = (ip.parse::<IpAddr>().unwrap(), port).into();
        let listener = listen(address, Traffic::Bytes).await.unwrap();
        let open = Arc::new(());
        let counter = Arc::downgrade(&open);
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                connections.spawn(greet(stream, port, counter.upgrade()));
            }
        });
        Self { port, open, _task: AbortOnDropHandle::new(task) }
    }

    /// The number of its open connections.
    pub fn count(&self) -> u32 {
        Arc::strong_count(&self.open) as u32 - 1
    }

    /// Waits until it has exactly `count` open connections.
    pub async fn holds(&self, count: u32) {
        eventually_eq("a program's connections", count, async || self.count()).await;
    }
}

async fn greet(mut stream: TcpStream, port: u16, _counted: Option<Arc<()>>) -> io::Result<()> {
    stream.write_u16(port).await?;
    // The buffer is allocated only once there is something to echo, since there may be thousands of connections.
    let mut first = [0; 4];
    stream.peek(&mut first).await?;
    if first == *b"slow" {
        sleep(Duration::from_millis(333)).await;
    }
    let (reader, mut writer) = stream.split();
    tokio::io::copy_buf(&mut BufReader::with_capacity(1 << 18, reader), &mut writer).await.map(drop)
}

/// Connects to `port`, and returns the port of the [`Greeter`] that answers.
pub async fn greeted(port: u16) -> io::Result<(u16, TcpStream)> {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).await?;
    Ok((in_time("a greeting", stream.read_u16()).await?, stream))
}
