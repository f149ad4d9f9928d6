//! A TCP proxy on loopback that misbehaves on demand.

use std::io;
use std::time::Duration;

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
    /// Nothing.
    None,
    /// It holds each piece that the target sends for this long.
    Late(Duration),
    /// It keeps them open and passes nothing on, until the fault changes.
    BlackHole,
    /// It closes them.
    Cut,
}

/// Relays its port to a target port, until dropped.
pub struct Proxy {
    port: u16,
    fault: watch::Sender<Fault>,
    _task: AbortOnDropHandle<()>,
}

impl Proxy {
    /// Starts relaying to `target` on loopback.
    pub async fn start(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let (fault, faults) = watch::channel(Fault::None);
        let task = tokio::spawn(async move {
            let mut relays = JoinSet::new();
            while let Ok((near, _)) = listener.accept().await {
                relays.spawn(relay(near, target, faults.clone()));
            }
        });
        Self { port, fault, _task: AbortOnDropHandle::new(task) }
    }

    /// `host:port` of its listener.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// Changes what it does.
    pub fn set(&self, fault: Fault) {
        self.fault.send_replace(fault);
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
    let ((from_near, to_near), (from_far, to_far)) = (near.split(), far.split());
    let up = pass(from_near, to_far, faults.clone(), false);
    let down = pass(from_far, to_near, faults.clone(), true);
    tokio::select! {
        biased;
        _ = faults.wait_for(|fault| *fault == Fault::Cut) => Ok(()),
        outcome = async { tokio::try_join!(up, down) } => outcome.map(drop),
    }
}

async fn pass(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut faults: watch::Receiver<Fault>,
    from_target: bool,
) -> io::Result<()> {
    let mut buffer = vec![0; 16 * 1024];
    loop {
        let count = from.read(&mut buffer).await?;
        let fault = faults.wait_for(|fault| *fault != Fault::BlackHole).await.map(|fault| *fault);
        if let (Ok(Fault::Late(delay)), true) = (fault, from_target) {
            sleep(delay).await;
        }
        if count == 0 {
            return to.shutdown().await;
        }
        to.write_all(&buffer[..count]).await?;
    }
}
