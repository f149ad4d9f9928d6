//! The module for Python. The tests themselves are in `tests/python`.

use std::future::pending;
use std::process::Command;

use futures_util::stream;
use zklb_server::{Bytes, Denied, Failure, Key, Keyed, Request, Server, Session};
use zklb_testkit::{Cluster, Pki, Process, PythonModule};

async fn passes(tests: &mut Command) {
    let mut python = Process::spawn(tests);
    assert!(python.exit().await.success(), "{}", python.stderr());
    assert!(!python.stderr().contains("Ran 0 tests"));
}

#[tokio::test]
async fn locks_and_elections() {
    let cluster = Cluster::shared().await;
    passes(&mut PythonModule::default().script("test_locks.py", &cluster)).await;
}

#[tokio::test]
async fn registrations_and_sockets() {
    let cluster = Cluster::shared().await;
    passes(&mut PythonModule::default().script("test_sockets.py", &cluster)).await;
}

struct Room;

impl Keyed for Room {
    async fn save(&mut self) -> Result<Bytes, Failure> {
        Ok(Bytes::new())
    }
}

async fn answer(room: Option<Key<Room>>, request: Request) -> Result<Bytes, Failure> {
    let numbers = (0..).map(|number: u64| Ok::<_, &str>(number.to_string()));
    match &request.payload()[..] {
        b"fail" => Err("as asked".into()),
        b"hang" => request.unless_cancelled(pending()).await,
        b"trace" => Ok(request.metadata("traceparent").unwrap().to_owned().into()),
        b"count" => request.stream(stream::iter(numbers.take(3))),
        b"endless" => request.stream(stream::iter(numbers)),
        b"break" => request.stream(stream::iter(numbers.take(1).chain([Err("the disk is gone")]))),
        b"say" => {
            room.unwrap().lock().await?.broadcast("said")?;
            Ok(Bytes::new())
        }
        _ => Ok(request.into_payload()),
    }
}

#[tokio::test]
async fn sessions() {
    let (cluster, pki, module) = (Cluster::shared().await, Pki::default(), PythonModule::default());
    for _ in 0..2 {
        let (client_tls, server_tls) = pki.sides();
        let settings = Server::builder().register(cluster.service()).rebalance(false);
        let server = settings.tls(server_tls).peer_tls(client_tls).bind(0).await.unwrap();
        let rooms = server.keys(async |_, _| Ok(Room)).unwrap();
        let log_in = move |session: Session| {
            let rooms = rooms.clone();
            async move {
                if session.credentials().is_none_or(|token| token != "good") {
                    return Err(Denied::because("a bad token").into());
                }
                let room = match session.key() {
                    Some(_) => Some(rooms.join(&session).await?),
                    None => None,
                };
                Ok(move |request| answer(room.clone(), request))
            }
        };
        tokio::spawn(server.serve_with(log_in, pending()));
    }
    cluster.has_children(&cluster.folder(), 2).await;
    passes(module.script("test_sessions.py", &cluster).env("PKI", pki.path(""))).await;
}
