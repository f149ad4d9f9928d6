//! A TCP proxy on loopback that misbehaves on demand.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

/// What a [`Proxy`] does to its connections, old and new.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The proxy relays faithfully.
    None,
    /// The proxy delays each piece that the target sends by this long.
    Late(Duration),
    /// The proxy keeps the connections open and passes nothing on, until the fault changes.
    BlackHole,
    /// A black hole for what is sent to the target only.
    LoseRequests,
    /// A black hole for what the target sends only.
    LoseReplies,
    /// The proxy closes the connections.
    Cut,
    /// The proxy resets the connections.
    Reset,
}

/// Relays its port to a target port, until dropped.
pub struct Proxy {
    port: u16,
    /// The fault of each generation of connections. The last entry governs new connections.
    faults: Arc<Mutex<Vec<watch::Sender<Fault>>>>,
    _task: AbortOnDropHandle<()>,
}

impl Proxy {
    /// Starts relaying to `target` on loopback.
    pub fn start(target: u16) -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let listener = TcpListener::from_std(listener).unwrap();
        let port = listener.local_addr().unwrap().port();
        let faults = Arc::new(Mutex::new(vec![watch::Sender::new(Fault::None)]));
        let current = faults.clone();
        let task = tokio::spawn(async move {
            let mut relays = JoinSet::new();
            while let Ok((near, _)) = listener.accept().await {
                while relays.try_join_next().is_some() {}
                relays.spawn(relay(near, target, current.lock().last().unwrap().subscribe()));
            }
        });
        Self { port, faults, _task: AbortOnDropHandle::new(task) }
    }

    /// The port of its listener.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// `host:port` of its listener.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// Changes the fault for the present connections and for new ones.
    pub fn set(&self, fault: Fault) {
        self.faults.lock().last().unwrap().send_replace(fault);
    }

    /// Leaves its present connections with `fault` for good, and relays new ones faithfully.
    pub fn abandon(&self, fault: Fault) {
        self.set(fault);
        self.faults.lock().push(watch::Sender::new(Fault::None));
    }
}

async fn relay(
    mut near: TcpStream,
    target: u16,
    mut faults: watch::Receiver<Fault>,
) -> io::Result<()> {
    let mut far = TcpStream::connect(("127.0.0.1", target)).await?;
    near.set_nodelay(true)?;
    far.set_nodelay(true)?;
    let (from_near, to_near) = near.split();
    let (from_far, to_far) = far.split();
    let up = pass(from_near, to_far, faults.clone(), false);
    let down = pass(from_far, to_near, faults.clone(), true);
    let reset = tokio::select! {
        biased;
        Ok(end) = faults.wait_for(|fault| matches!(fault, Fault::Cut | Fault::Reset)) => *end == Fault::Reset,
        _ = async { tokio::try_join!(up, down) } => false,
    };
    if reset { near.set_zero_linger() } else { Ok(()) }
}

async fn pass(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut faults: watch::Receiver<Fault>,
    from_target: bool,
) -> io::Result<()> {
    let mut buffer = vec![0; 16 * 1024];
    let one_way = if from_target { Fault::LoseReplies } else { Fault::LoseRequests };
    loop {
        let count = from.read(&mut buffer).await?;
        let fault = faults
            .wait_for(|fault| ![Fault::BlackHole, one_way].contains(fault))
            .await
            .map(|fault| *fault);
        if let (Ok(Fault::Late(delay)), true) = (fault, from_target) {
            sleep(delay).await;
        }
        if count == 0 {
            return to.shutdown().await;
        }
        to.write_all(&buffer[..count]).await?;
    }
}
