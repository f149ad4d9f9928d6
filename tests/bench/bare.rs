//! The baselines: tokio servers with no framing, heartbeats or counting, and tonic.

use std::process::Command;

use bytes::BytesMut;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tonic::transport::server::TcpIncoming;
use zklb_balance::Count;
use zklb_localzk::free_port;
use zklb_testkit::WorkServer;
use zklb_testkit::stock::serve_tonic;
use zklb_wire::Frame;

/// The argument that makes the benchmark's own executable such a server.
pub const ROLE: &str = "bare";

/// Starts a server that echoes.
pub async fn start() -> WorkServer {
    start_as("echo").await
}

/// Starts a server that answers the first bytes with a welcome, and any others with a pong.
pub async fn start_ponging() -> WorkServer {
    start_as("pong").await
}

/// Starts a stock tonic server.
pub async fn start_tonic() -> WorkServer {
    start_as("tonic").await
}

async fn start_as(kind: &str) -> WorkServer {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([ROLE, kind]);
    WorkServer::start(command, free_port().unwrap()).await
}

pub async fn serve(kind: &str, port: u16) -> ! {
    let encode = |frame| -> &[u8] {
        let mut bytes = BytesMut::new();
        Frame::encode(frame, &mut bytes);
        bytes.to_vec().leak()
    };
    let count = Count { connections: 1, weight: 1.try_into().unwrap(), ramp: 100, revision: 1 };
    let welcome =
        encode(Frame::Welcome { count, max_payload: 0, capabilities: Default::default() });
    let pong = encode(Frame::Pong);
    let listener = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
    eprintln!("listening on {port}");
    if kind == "tonic" {
        serve_tonic(port, TcpIncoming::from(listener).with_nodelay(Some(true))).await;
        unreachable!();
    }
    loop {
        let (mut stream, _) = listener.accept().await.unwrap();
        let mut answer = (kind == "pong").then_some(welcome);
        stream.set_nodelay(true).unwrap();
        tokio::spawn(async move {
            let mut buffer = [0; 1024];
            while let Ok(count @ 1..) = stream.read(&mut buffer).await
                && stream.write_all(answer.unwrap_or(&buffer[..count])).await.is_ok()
            {
                answer = answer.map(|_| pong);
            }
        });
    }
}

pub async fn connect(port: u16) -> TcpStream {
    let stream = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    stream.set_nodelay(true).unwrap();
    stream
}

pub async fn echo(stream: &mut TcpStream) {
    try_echo(stream).await.unwrap();
}

pub async fn try_echo(stream: &mut TcpStream) -> std::io::Result<()> {
    let mut message = [0; 64];
    stream.write_all(&message).await?;
    stream.read_exact(&mut message).await.map(drop)
}
