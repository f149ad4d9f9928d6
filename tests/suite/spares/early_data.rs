//! Whatever a forwarder does once it has a client's first bytes, they reach one program at most. The test plays that
//! forwarder.

use std::time::Duration;

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use zklb_balance::Count;
use zklb_testkit::{Cluster, Greeter, ListenerProcess, WorkServer, greeted, in_time};
use zklb_wire::{Ask, Feature, Frame, GoodbyeReason, Link, LinkError, MAX_HELLO, Reason};

use super::DISTANCE;
use crate::streams::is_reset;

const REQUEST: &[u8] = b"once";
const EMPTY: Count =
    Count { connections: 0, weight: std::num::NonZeroU32::MIN, ramp: 100, revision: 1 };

/// A real forwarder with some load, and the empty one that the listener therefore prefers.
struct Scene {
    listener: ListenerProcess,
    program: Greeter,
    /// The connections on which the empty forwarder has had a hello and early data, and has not answered.
    unanswered: mpsc::UnboundedReceiver<TcpStream>,
    _held: (Cluster, WorkServer, Vec<TcpStream>, AbortOnDropHandle<()>),
}

impl Scene {
    async fn new() -> Self {
        let cluster = Cluster::shared().await;
        let program = Greeter::start().await;
        let real = cluster.forward(program.port, "").await;
        let listener = cluster.listener("--connect-timeout 1m --heartbeat 1s").await;
        let mut load = Vec::new();
        for _ in 0..5 {
            load.push(greeted(listener.port).await.unwrap().1);
        }
        let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let zklb = json!({"protocol": "zklb-stream/1", "connections": 0, "revision": 1});
        let port = socket.local_addr().unwrap().port();
        cluster
            .put_record("far", json!({"address": "127.0.0.1", "port": port, "zklb": zklb}))
            .await;
        let (sender, unanswered) = mpsc::unbounded_channel();
        let forwarder = AbortOnDropHandle::new(tokio::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                connections.spawn(play(socket.accept().await.unwrap().0, sender.clone()));
            }
        }));
        Self { listener, program, unanswered, _held: (cluster, real, load, forwarder) }
    }

    /// Connects until the request has gone ahead of a welcome. Returns the client, and the forwarder's connection.
    async fn early_request(&mut self) -> (TcpStream, TcpStream) {
        let attempts = async {
            loop {
                let mut client =
                    TcpStream::connect(("127.0.0.1", self.listener.port)).await.unwrap();
                client.write_all(REQUEST).await.unwrap();
                tokio::select! {
                    connection = self.unanswered.recv() => return (client, connection.unwrap()),
                    _ = client.read_u8() => sleep(DISTANCE * 3).await,
                }
            }
        };
        in_time("early data", attempts).await
    }

    /// Checks that the real forwarder's program has the request, once.
    async fn is_served(&mut self, mut client: TcpStream) {
        client.shutdown().await.unwrap();
        let mut reply = Vec::new();
        let refuse_again = async {
            loop {
                refuse(self.unanswered.recv().await.unwrap()).await;
            }
        };
        tokio::select! {
            read = in_time("the reply", client.read_to_end(&mut reply)) => assert!(read.is_ok(), "{read:?}"),
            () = refuse_again => {}
        }
        assert_eq!(reply, [&self.program.port.to_be_bytes(), REQUEST].concat());
    }
}

/// Holds spares, and passes on each connection whose request comes early. Any other is refused.
async fn play(
    socket: TcpStream,
    unanswered: mpsc::UnboundedSender<TcpStream>,
) -> Result<(), LinkError> {
    let mut link = Link::new(socket, MAX_HELLO);
    let is_probe = loop {
        match link.recv().await? {
            Frame::Hello(hello) if !hello.capabilities.has(Feature::Spare) => {
                break hello.ask == Ask::COUNT;
            }
            _ => sleep(DISTANCE).await,
        }
        link.send(Frame::Pong).await?;
    };
    let (mut socket, early) = link.into_parts();
    let mut request = [0; REQUEST.len()];
    let mut input = (&early[..]).chain(&mut socket);
    match timeout(DISTANCE * 2, input.read_exact(&mut request)).await {
        Ok(Ok(_)) if !is_probe => drop(unanswered.send(socket)),
        _ => refuse(socket).await,
    }
    Ok(())
}

async fn refuse(socket: TcpStream) {
    let refusal = Frame::Refusal { reason: Reason::Full, count: EMPTY, message: String::new() };
    let _ = Link::new(socket, 0).send(refusal).await;
}

#[tokio::test]
async fn after_a_refusal_or_a_goodbye_another_forwarder_gets_the_bytes() {
    let mut scene = Scene::new().await;
    let (client, connection) = scene.early_request().await;
    refuse(connection).await;
    scene.is_served(client).await;

    let (client, connection) = scene.early_request().await;
    let goodbye = Frame::Goodbye { reason: GoodbyeReason::Other, message: String::new() };
    Link::new(connection, 0).send(goodbye).await.unwrap();
    scene.is_served(client).await;
}

#[tokio::test]
async fn after_an_end_or_a_silence_the_client_is_reset_and_no_other_forwarder_gets_the_bytes() {
    let mut scene = Scene::new().await;
    for is_orderly in [true, false] {
        let (mut client, connection) = scene.early_request().await;
        if !is_orderly {
            connection.set_zero_linger().unwrap();
        }
        drop(connection);
        is_reset(&mut client).await;
    }

    let (mut client, _frozen) = scene.early_request().await;
    is_reset(&mut client).await;
    scene.listener.logs("whose first bytes may have arrived").await;
}

#[tokio::test]
async fn a_welcome_that_comes_after_the_hedge_delay_still_opens_the_stream() {
    let mut scene = Scene::new().await;
    let (mut client, connection) = scene.early_request().await;
    sleep(Duration::from_millis(1200)).await;
    let mut link = Link::new(connection, 0);
    link.queue(Frame::Welcome { count: EMPTY, max_payload: 0, capabilities: Default::default() });
    link.queue_bytes("!".into());
    link.flush().await.unwrap();
    assert_eq!(in_time("the reply", client.read_u8()).await.unwrap(), b'!');

    client.write_all(b"more").await.unwrap();
    client.shutdown().await.unwrap();
    let mut rest = String::new();
    in_time("the rest", link.into_parts().0.read_to_string(&mut rest)).await.unwrap();
    assert_eq!(rest, "more");
}
