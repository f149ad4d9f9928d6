//! A relay to a node's quorum port, which waits for that port to open.
//!
//! A new leader opens its port a moment after its followers first dial it. They try again if they are refused, but a
//! proxy accepts and then hangs up, which sends them back to the election while the leader waits out its `initLimit`.
//! Without this between the proxy and the port, most elections would take 5 s longer than on a real network.

use std::io;
use std::net::Ipv4Addr;
use std::time::Duration;

use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::sleep;

const TRIES: usize = 50;
const PAUSE: Duration = Duration::from_millis(20);

/// Relays to `target` on loopback for the rest of the run, and returns its own port.
pub(super) fn start(target: u16) -> io::Result<u16> {
    let socket = TcpSocket::new_v4()?;
    socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
    let port = socket.local_addr()?.port();
    tokio::spawn(relay(socket.listen(16)?, target));
    Ok(port)
}

async fn relay(listener: TcpListener, target: u16) {
    while let Ok((mut near, _)) = listener.accept().await {
        tokio::spawn(async move {
            let mut far = connect(target).await?;
            near.set_nodelay(true)?;
            far.set_nodelay(true)?;
            copy_bidirectional(&mut near, &mut far).await
        });
    }
}

async fn connect(port: u16) -> io::Result<TcpStream> {
    let dial = || TcpStream::connect((Ipv4Addr::LOCALHOST, port));
    for _ in 1..TRIES {
        match dial().await {
            Ok(socket) => return Ok(socket),
            Err(_) => sleep(PAUSE).await,
        }
    }
    dial().await
}
