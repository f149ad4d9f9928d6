//! Today's client and server, each with a peer that speaks only the fixed bytes of the first release.

use std::time::Duration;

use bytes::BytesMut;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;
use zklb_client::{Bytes, CallError, Client};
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
async fn a_released_client_is_welcomed_as_ever_and_served_in_order_by_a_concurrent_server() {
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
    // It takes a code that it does not know for 0, and shows the message.
    let mut goodbye = sample("goodbye-0");
    goodbye[KIND + 1] = 4;
    assert_eq!(read(&mut stream).await.unwrap(), goodbye);
}

#[tokio::test]
async fn a_released_client_is_told_why_it_is_denied() {
    let deny =
        async |_| Err::<fn(Request) -> std::future::Ready<_>, _>(Denied::because("no").into());
    let (_, refusal) = say_hello(&TestServer::checking(Server::builder(), deny).await).await;
    assert_eq!(refusal[..=KIND], sample("refusal-0")[..=KIND]);
    assert!(refusal.ends_with(b"\0\x02no"));
}

/// Answers as a released server does. Returns false if it has been sent anything that such a server would not take.
async fn serve_as_released(mut stream: TcpStream) -> bool {
    /// Where a hello has its `ask`.
    const ASK: usize = 30;
    while let Some(frame) = read(&mut stream).await {
        let is = |name| frame[KIND] == sample(name)[KIND];
        let answer = if is("hello") && frame[ASK] == 1 {
            sample("seat")
        } else if is("hello") || is("keep") {
            sample("welcome")
        } else if is("request") {
            sleep(Duration::from_millis(100)).await;
            numbered("reply-0", frame[ID])
        } else {
            return false;
        };
        let _ = stream.write_all(&answer).await;
    }
    true
}

#[tokio::test]
async fn a_released_server_is_sent_nothing_new_and_what_it_lacks_is_named() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let old: zklb_client::Address = listener.local_addr().unwrap().into();
    let (report, mut upsets) = tokio::sync::mpsc::unbounded_channel();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let report = report.clone();
            tokio::spawn(async move { serve_as_released(stream).await || report.send(()).is_ok() });
        }
    });
    let client = Client::builder(vec![old.clone()]).connect_timeout(Duration::from_secs(2)).build();
    let session = client.connect().await.unwrap();
    let first = session.send("one").await;
    let dropped = session.send("two").await;
    assert_eq!(first.await.unwrap(), "hi");
    drop(dropped);
    let traced = zklb_client::Request::new("").metadata("traceparent", "t");
    assert_eq!(session.call(traced).await, Err(CallError::Unsupported("metadata")));
    assert_eq!(session.call("four").await.unwrap(), "hi");
    assert!(upsets.try_recv().is_err());
}
