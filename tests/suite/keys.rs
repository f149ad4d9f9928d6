//! Keys with one owner, on real ZooKeeper. The simulation has the sweep of faults, and `examples` a whole application.

mod board;

use std::num::NonZeroU32;
use std::time::Duration;

use futures_util::future::{join_all, ready};
use futures_util::{StreamExt, TryStreamExt};
use zklb_client::{CallError, Client, ConnectError, Event, Events, Session};
use zklb_server::testing::{TestKeys, TestSession};
use zklb_server::{BindError, Builder, Bytes, Server};
use zklb_testkit::{
    Cluster, Fault, Pki, Process, Proxy, eventually, eventually_eq, hello, in_time, shake_hands,
};
use zklb_wire::{Ask, Frame, Hello, KeyHandover, WantedKey};

use self::board::{Board, Boards, Journal};

fn registered(cluster: &Cluster) -> Builder {
    Server::builder().register(cluster.service())
}

/// Opens a session, and takes the event with which it begins.
async fn join(client: &Client, key: &str) -> (Session, Events) {
    let (session, mut events) = client.with_key(key).connect_with_events().await.unwrap();
    assert_eq!(next(&mut events).await, Event::CatchUp);
    (session, events)
}

async fn next(events: &mut Events) -> Event {
    in_time("an event", events.recv()).await.unwrap()
}

async fn owner_of(cluster: &Cluster, key: &str) -> Option<String> {
    Some(cluster.zklb(&format!("status --owner-of {key}")).await.ok()?.trim().into())
}

#[tokio::test]
async fn sessions_of_many_clients_meet_on_one_owner_and_new_keys_spread() {
    let cluster = Cluster::shared().await;
    let journal = Journal::default();
    let _servers = join_all([(); 3].map(|()| Boards::start(registered(&cluster), &journal))).await;
    cluster.has_children(&cluster.folder(), 3).await;
    let clients = [(); 4].map(|()| Client::new(cluster.service()));
    let keys = Vec::from_iter((0..9).map(|number| format!("räume/{number}")));
    let mut sessions = Vec::new();
    for key in &keys {
        let same = join_all(clients.iter().map(|client| join(client, key))).await;
        let owner = same[0].0.server().unwrap();
        assert!(same.iter().all(|(session, _)| session.server().as_ref() == Some(&owner)));
        assert_eq!(owner_of(&cluster, key).await, Some(owner.to_string()));
        sessions.push(same);
    }
    assert_eq!(journal.lines().len(), 9, "{:?}", journal.lines());
    let is_counted = async || {
        cluster.zklb("status").await.unwrap().contains("36 sessions and 9 keys on 3 servers")
    };
    eventually("the keys to be counted", is_counted).await;
    assert!(cluster.published().await.iter().all(|(_, count)| *count > 0));
    let unknown = cluster.zklb("status --owner-of other").await.unwrap_err();
    assert!(unknown.contains(r#"owns the key "other""#), "{unknown}");

    sessions[0][0].0.call("write one").await.unwrap();
    for (_, events) in &mut sessions[0] {
        assert_eq!(next(events).await, Event::Push("one".into()));
    }
}

#[tokio::test]
async fn a_key_of_the_largest_size_moves_under_mutual_tls_with_its_requests_and_pushes_in_order() {
    let cluster = Cluster::shared().await;
    let (journal, pki) = (Journal::default(), Pki::default());
    let (client_tls, server_tls) = pki.sides();
    let settings = registered(&cluster).tls(server_tls).max_frame(2 << 20);
    let without_peers = settings.clone().bind(0).await.unwrap();
    let refused = without_peers.keys(Board::opener(&journal)).unwrap_err();
    assert!(matches!(refused, BindError::Keys(cause) if cause.contains("peer_tls")));

    let settings = settings.peer_tls(client_tls.clone());
    let first = Boards::start(settings.clone(), &journal).await;
    let client = Client::builder(cluster.service()).tls(client_tls).build();
    let (writer, _) = join(&client, "a").await;
    let (_reader, mut events) = join(&client, "a").await;
    writer.call(format!("grow {}", (2 << 20) - 3)).await.unwrap();
    let second = Boards::start(settings, &journal).await;
    cluster.has_children(&cluster.folder(), 2).await;

    first.stop.cancel();
    let mut written = 0;
    while writer.server() != Some(second.address.clone()) {
        let batch = join_all(
            (written..written + 20).map(|it| writer.send(format!("write {:03}", it % 1000))),
        )
        .await;
        assert!(join_all(batch).await.iter().all(Result::is_ok));
        written += 20;
    }
    let mut pushes = 0;
    while pushes < written {
        match next(&mut events).await {
            Event::Push(text) => assert_eq!(text, format!("{:03}", pushes % 1000)),
            Event::Moved { .. } => continue,
            other => panic!("{other:?}"),
        }
        pushes += 1;
    }
    in_time("the stop", first.task).await.unwrap();
    assert_eq!(journal.lines(), ["open a None", "open a Some(2097152)"]);
}

#[tokio::test]
async fn an_owner_that_is_cut_off_from_zookeeper_stops_before_the_next_one_starts_with_no_state() {
    let cluster = Cluster::start(1).await;
    let journal = Journal::default();
    let proxy = Proxy::start(cluster.zk.rsplit_once(':').unwrap().1.parse().unwrap());
    let service = zklb_server::Service::new(&proxy.address(), &cluster.name).unwrap();
    let service = service.session_timeout(Duration::from_secs(2));
    let _first = Boards::start(Server::builder().register(service), &journal).await;
    let (session, mut events) = join(&Client::new(cluster.service()), "a").await;
    let token = async || {
        String::from_utf8_lossy(&session.call("token").await.unwrap()).parse::<u64>().unwrap()
    };
    let before = token().await;
    let second = Boards::start(registered(&cluster), &journal).await;

    proxy.set(Fault::BlackHole);
    assert!(matches!(next(&mut events).await, Event::Lost { .. }));
    assert!(matches!(next(&mut events).await, Event::Resumed { to, .. } if to == second.address));
    assert_eq!(next(&mut events).await, Event::CatchUp);
    assert!(token().await > before);
    assert_eq!(journal.lines(), ["open a None", "open a None"]);
    assert_eq!(journal.owners_at_once(), 1);
}

#[tokio::test]
async fn a_key_is_released_once_it_is_unused_or_its_last_server_stops() {
    let cluster = Cluster::shared().await;
    let journal = Journal::default();
    let settings = registered(&cluster).key_idle_timeout(Duration::from_millis(200));
    let server = Boards::start(settings.drain_timeout(Duration::from_secs(2)), &journal).await;
    let client = Client::new(cluster.service());
    join(&client, "a").await.0.close().await;
    eventually_eq("the owner", None, async || owner_of(&cluster, "a").await).await;
    let _again = join(&client, "a").await;
    server.stop.cancel();
    in_time("the stop", server.task).await.unwrap();
    assert_eq!(journal.lines(), ["open a None", "release a", "open a None", "release a"]);
    assert_eq!(owner_of(&cluster, "a").await, None);
}

#[tokio::test]
async fn a_drain_takes_unused_keys_too_and_waits_for_a_stream_and_for_a_state_that_fits() {
    let cluster = Cluster::shared().await;
    let journal = Journal::default();
    let first = Boards::start(registered(&cluster).rebalance(false), &journal).await;
    let client = Client::new(cluster.service());
    join(&client, "unused").await.0.close().await;
    let (streaming, _) = join(&client, "streaming").await;
    let mut export = streaming.stream("export 100").await.unwrap();
    let (large, _) = join(&client, "large").await;
    large.call(format!("grow {}", 9 << 20)).await.unwrap();
    let second = Boards::start(registered(&cluster), &journal).await;
    cluster.has_children(&cluster.folder(), 2).await;

    cluster.zklb(&format!("drain {}", first.address)).await.unwrap();
    let has_moved = async |key| owner_of(&cluster, key).await == Some(second.address.to_string());
    eventually("the unused key to move", async || has_moved("unused").await).await;
    assert!(!has_moved("streaming").await);
    for _ in 0..100 {
        assert!(export.recv().await.unwrap().is_some());
    }
    assert_eq!(export.recv().await, Ok(None));
    eventually("the other key to move", async || has_moved("streaming").await).await;
    assert_eq!(large.call("write still").await, Ok(Bytes::new()));
    assert_eq!(large.server(), Some(first.address));
}

#[tokio::test]
async fn a_client_that_falls_behind_is_told_to_catch_up_and_a_panic_under_the_lock_drops_the_key() {
    let cluster = Cluster::shared().await;
    let journal = Journal::default();
    let _server = Boards::start(registered(&cluster), &journal).await;
    let (session, mut events) = join(&Client::new(cluster.service()), "a").await;
    // With a healthy server beside the owner, the owner's breaker opens.
    let _other = Boards::start(registered(&cluster), &journal).await;
    cluster.has_children(&cluster.folder(), 2).await;
    session.call("flood 100").await.unwrap();
    let mut pushes = 0;
    while next(&mut events).await != Event::CatchUp {
        pushes += 1;
    }
    assert!((1..100).contains(&pushes), "{pushes}");

    for _ in 0..100 {
        assert!(matches!(session.call("grow x").await, Err(CallError::Failed(_))));
    }
    assert_eq!(session.call("panic").await, Err(CallError::Panicked));
    session.call("write again").await.unwrap();
    assert_eq!(journal.lines(), ["open a None", "open a None"]);
}

#[tokio::test]
async fn a_client_with_too_many_unread_events_still_gets_replies_and_its_stream_blocks_nobody() {
    let cluster = Cluster::shared().await;
    let _server = Boards::start(registered(&cluster), &Journal::default()).await;
    let (session, mut events) = join(&Client::new(cluster.service()), "a").await;
    let _unread = session.stream("export 1000").await.unwrap();
    for _ in 0..40 {
        in_time("a reply", session.call("flood 8")).await.unwrap();
    }
    let mut pushes = 0;
    while next(&mut events).await != Event::CatchUp {
        pushes += 1;
    }
    assert_eq!(pushes, 64);
    session.call("write next").await.unwrap();
    assert_eq!(next(&mut events).await, Event::Push("next".into()));
}

#[tokio::test]
async fn a_stop_moves_a_key_from_under_a_stuck_request_and_those_behind_it_run_on_the_next_owner() {
    let cluster = Cluster::shared().await;
    let journal = Journal::default();
    let settings = registered(&cluster).drain_timeout(Duration::from_secs(4));
    let first = Boards::start(settings, &journal).await;
    let (session, _) = join(&Client::new(cluster.service()), "flaky").await;
    let _second = Boards::start(registered(&cluster), &journal).await;
    cluster.has_children(&cluster.folder(), 2).await;
    session.call("write one").await.unwrap();
    let (stuck, behind) = (session.send("hang").await, session.send("write two").await);
    eventually("the request to begin", async || journal.lines().contains(&"hang".into())).await;
    first.stop.cancel();
    assert_eq!((stuck.await, behind.await), (Err(CallError::Interrupted), Ok(Bytes::new())));
    let opened = ["open flaky None", "hang", "fail", "fail", "open flaky Some(3)"];
    assert_eq!(journal.lines(), opened);
}

#[tokio::test]
async fn a_state_that_the_next_owner_cannot_read_goes_back_to_a_server_that_can() {
    let cluster = Cluster::shared().await;
    let (old, new) = (Journal::default(), Journal::unable_to_read());
    let first = Boards::start(registered(&cluster), &old).await;
    let client = Client::new(cluster.service());
    let mut sessions = join_all(["a", "b", "c", "d"].map(|key| join(&client, key))).await;
    let _second = Boards::start(registered(&cluster), &new).await;
    let is_back = async || old.lines().iter().any(|line| line.contains("Some"));
    eventually("a key to come back", is_back).await;
    for (session, events) in &mut sessions {
        session.call("write still").await.unwrap();
        assert_eq!(session.server().as_ref(), Some(&first.address));
        let mut others = events.filter(|event| ready(!matches!(event, Event::Moved { .. })));
        assert_eq!(others.next().await, Some(Event::Push("still".into())));
    }
}

#[tokio::test]
async fn streams_that_overlap_do_not_hold_a_drain_up() {
    let cluster = Cluster::shared().await;
    let journal = Journal::default();
    let first = Boards::start(registered(&cluster), &journal).await;
    let (session, _) = join(&Client::new(cluster.service()), "a").await;
    let second = Boards::start(registered(&cluster), &journal).await;
    cluster.has_children(&cluster.folder(), 2).await;
    let mut open = session.stream("export 40").await.unwrap();
    cluster.zklb(&format!("drain {}", first.address)).await.unwrap();
    let overlap = async {
        while session.server().as_ref() != Some(&second.address) {
            let read_slowly = async {
                tokio::time::sleep(Duration::from_millis(300)).await;
                assert_eq!(open.try_collect::<Vec<_>>().await.unwrap().len(), 40);
            };
            open = tokio::join!(session.stream("export 40"), read_slowly).0.unwrap();
        }
    };
    in_time("the move", overlap).await;
}

#[tokio::test]
async fn only_a_client_that_has_logged_in_with_a_good_key_claims_one() {
    let cluster = Cluster::shared().await;
    let journal = Journal::default();
    let settings = registered(&cluster).max_connections(NonZeroU32::new(2));
    let _server = Boards::start(settings, &journal).await;
    let client = Client::builder(cluster.service()).connect_timeout(Duration::from_secs(3)).build();
    for (client, cause) in [
        (client.clone(), "needs a key"),
        (client.with_key(""), "1 to 255 bytes"),
        (client.with_key("x".repeat(70_000)), "1 to 255 bytes"),
        (client.with_key(b"\xff"), "UTF-8"),
        (client.with_key("private"), "log in"),
        (client.with_key("missing"), "no such board"),
    ] {
        let error = client.connect().await.unwrap_err();
        assert!(matches!(&error, ConnectError::Denied(it) if it.contains(cause)), "{error}");
    }
    assert_eq!(journal.lines(), [""; 0]);

    let folder = tempfile::TempDir::new().unwrap();
    let file = folder.path().join("token");
    std::fs::write(&file, "\u{feff}sesame\r\n").unwrap();
    let flags = format!("--key private --credentials-file {}", file.display());
    let mut console = Process::spawn(&mut cluster.command("client-runner", &flags));
    console.write("write hello\n");
    console.prints("hello").await;

    let _second = client.with_key("private").with_credentials(|| "sesame").connect().await.unwrap();
    assert!(client.with_key("private").with_credentials(|| "sesame").connect().await.is_err());
}

#[tokio::test]
async fn a_hand_over_without_the_owners_secret_takes_nothing() {
    let cluster = Cluster::shared().await;
    let journal = Journal::default();
    let first = Boards::start(registered(&cluster), &journal).await;
    let _session = join(&Client::new(cluster.service()), "a").await;
    let owners = cluster.children(&format!("/zklb/{}/key-owners", cluster.name)).await;
    let second = Boards::start(registered(&cluster), &journal).await;
    let owner = u128::from_str_radix(&owners[0], 16).unwrap().to_be_bytes();
    for (key, size) in [("a", 6), ("a", 100_000), ("new", 6)] {
        let key = Some(WantedKey { name: key.into(), ticket: 0, is_handover: true });
        let hello = Hello { key, ..hello(Ask::ANY_LOAD, Duration::from_secs(1)) };
        let (mut link, welcome) = shake_hands(second.address.port(), hello).await;
        assert!(matches!(welcome, Frame::Welcome { .. }));
        let forged = KeyHandover { followers: vec![], state: vec![0; size].into() };
        link.queue(Frame::Credentials([owner, [0; 16]].concat().into()));
        link.queue(Frame::Request {
            id: 1,
            timeout: None,
            metadata: Default::default(),
            payload: forged.encode(),
        });
        while let Ok(frame) = link.recv().await {
            assert_eq!(frame, Frame::Pong);
        }
    }
    assert_eq!(owner_of(&cluster, "a").await, Some(first.address.to_string()));
    assert_eq!(journal.lines(), ["open a None"]);
}

#[tokio::test]
async fn keys_can_be_tested_with_no_socket_and_no_zookeeper() {
    let journal = Journal::default();
    let boards = TestKeys::new(Board::opener(&journal));
    let mut clients = [(); 2].map(|()| TestSession::with(Some("a"), ""));
    let mut handler = board::admit(boards.keys(), clients[0].session()).await.unwrap();
    let _other = board::admit(boards.keys(), clients[1].session()).await.unwrap();
    clients[0].call(&mut handler, "write one").await.unwrap();
    assert_eq!(clients[1].take_pushes(), ["one"]);

    boards.hand_over("a").await.unwrap();
    assert!(clients[0].call(&mut handler, "write two").await.is_err());
    let [mut client, mut late] = clients.map(TestSession::moved);
    let mut handler = board::admit(boards.keys(), client.session()).await.unwrap();
    assert_eq!(client.call(&mut handler, "token").await.unwrap(), "2");
    client.call(&mut handler, "write three").await.unwrap();
    let _late = board::admit(boards.keys(), late.session()).await.unwrap();
    assert_eq!(late.take_pushes(), ["three"]);
    boards.crash("a").await.unwrap();
    board::admit(boards.keys(), TestSession::with(Some("a"), "").session()).await.unwrap();
    boards.release("a").await.unwrap();
    assert_eq!(journal.lines(), ["open a None", "open a Some(3)", "open a None", "release a"]);
}
