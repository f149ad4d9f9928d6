//! A server serves a client that names no features, and that speaks only the fixed bytes of the samples.

use std::time::Duration;

use bytes::BytesMut;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::sleep;
use zklb_server::{Concurrent, Denied, Request, Server, Session};
use zklb_testkit::{TestServer, in_time};

use crate::samples::released_frames;

/// Where a frame has its kind, and where a request or a reply has the last byte of its id.
const KIND: usize = 4;
const ID: usize = 12;

fn sample(name: &str) -> BytesMut {
    released_frames().remove(name).unwrap()
}

fn numbered(name: &str, id: u8) -> BytesMut {
    let mut frame = sample(name);
    frame[ID] = id;
    frame
}

/// The next frame that is no heartbeat, unless the connection ends.
async fn read(stream: &mut TcpStream) -> Option<Vec<u8>> {
    loop {
        let length = in_time("a frame", stream.read_u32()).await.ok()?;
        let mut frame = length.to_be_bytes().to_vec();
        stream.take(length.into()).read_to_end(&mut frame).await.ok()?;
        if frame != sample("ping") && frame != sample("pong") {
            return Some(frame);
        }
    }
}

async fn say_hello(server: &TestServer) -> (TcpStream, Vec<u8>) {
    let mut stream = TcpStream::connect(("127.0.0.1", server.address.port())).await.unwrap();
    stream.write_all(&sample("hello")).await.unwrap();
    let answer = read(&mut stream).await.unwrap();
    (stream, answer)
}

#[tokio::test]
async fn a_client_with_no_features_is_told_of_none_and_served_in_order_by_a_concurrent_server() {
    let open = async |session: Session| {
        let handler = move |request: Request| {
            let session = session.clone();
            async move {
                match request.id() {
                    1 => sleep(Duration::from_millis(100)).await,
                    3 => session.close("bye"),
                    _ => {}
                }
                Ok(request.into_payload())
            }
        };
        Ok(Concurrent::new(handler, 8))
    };
    let server = TestServer::checking(Server::builder(), open).await;
    let (mut stream, welcome) = say_hello(&server).await;
    assert_eq!(welcome[..=KIND], sample("welcome")[..=KIND]);

    let patient = |id| [&numbered("request", id)[..=ID], &[0; 4], b"hi"].concat();
    stream.write_all(&[1, 2, 3].map(patient).concat()).await.unwrap();
    for id in [1, 2, 3] {
        assert_eq!(read(&mut stream).await.unwrap(), numbered("reply-0", id));
    }
    // Such a client takes a code that it does not know for 0, and shows the message.
    let mut goodbye = sample("goodbye-0");
    goodbye[KIND + 1] = 4;
    assert_eq!(read(&mut stream).await.unwrap(), goodbye);
}

#[tokio::test]
async fn a_client_with_no_features_is_told_why_it_is_denied() {
    let deny =
        async |_| Err::<fn(Request) -> std::future::Ready<_>, _>(Denied::because("no").into());
    let (_, refusal) = say_hello(&TestServer::checking(Server::builder(), deny).await).await;
    assert_eq!(refusal[..=KIND], sample("refusal-0")[..=KIND]);
    assert!(refusal.ends_with(b"\0\x02no"));
}
