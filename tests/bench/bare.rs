//! The floor: a tokio echo server with no framing, heartbeats or counting.

use std::process::Command;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use zklb_localzk::free_port;
use zklb_testkit::WorkServer;

/// The argument that makes the benchmark's own executable this server.
pub const ROLE: &str = "bare-echo";

pub async fn start() -> WorkServer {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.arg(ROLE);
    WorkServer::start(command, free_port().unwrap()).await
}

pub async fn serve(port: u16) -> ! {
    let listener = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
    eprintln!("listening on {port}");
    loop {
        let (mut stream, _) = listener.accept().await.unwrap();
        stream.set_nodelay(true).unwrap();
        tokio::spawn(async move {
            let mut buffer = [0; 1024];
            while let Ok(count @ 1..) = stream.read(&mut buffer).await
                && stream.write_all(&buffer[..count]).await.is_ok()
            {}
        });
    }
}

pub async fn connect(port: u16) -> TcpStream {
    let stream = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    stream.set_nodelay(true).unwrap();
    stream
}

pub async fn echo(stream: &mut TcpStream) {
    let mut message = [0; 64];
    stream.write_all(&message).await.unwrap();
    stream.read_exact(&mut message).await.unwrap();
}
