//! What an application sees of a move: the same session, with nothing lost, repeated or reordered.

mod counter;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use tokio::sync::Semaphore;
use tokio::time::interval;
use tokio_util::sync::CancellationToken;
use zklb_client::{Address, Client, Event, Reply, SessionId};
use zklb_localzk::free_port;
use zklb_server::{Bytes, PushError, Request, Server, Session};
use zklb_testkit::{
    Cluster, Fault, Proxy, Signal, TestServer, WorkServer, eventually, eventually_eq, in_time,
};

use self::counter::Counter;

/// Two servers, of which the first is the one that `session` is on.
fn in_order(mut servers: [TestServer; 2], session: &zklb_client::Session) -> [TestServer; 2] {
    servers.sort_by_key(|server| Some(&server.address) != session.server().as_ref());
    servers
}

fn client_of(servers: &[TestServer]) -> Client {
    Client::new(Vec::from_iter(servers.iter().map(|server| server.address.clone())))
}

#[tokio::test]
async fn after_a_crash_the_next_handler_gets_the_state_of_the_last_reply() {
    let server = TestServer::start(Counter::new).await;
    let proxy = Proxy::start(server.address.port());
    let client = Client::new(vec![proxy.address().parse::<Address>().unwrap()]);
    let (session, events) = client.connect_with_events().await.unwrap();
    assert_eq!(session.call("0").await.unwrap(), [1, 0][..]);

    proxy.abandon(Fault::Cut);
    in_time("a failover", events.any(async |event| matches!(event, Event::Resumed { .. }))).await;
    assert_eq!(session.call("0").await.unwrap(), [2, 0][..]);
}

#[tokio::test]
async fn a_state_is_bounded_and_an_empty_one_clears_it() {
    let keeper = |session: Session| {
        assert!(matches!(
            session.leave_state(vec![0; 4097]),
            Err(PushError::TooLarge { limit: 4096, .. })
        ));
        move |request: Request| {
            let left = session.leave_state(request.into_payload());
            let found = session.state_from_client().cloned().unwrap_or("none".into());
            async move { Ok(left.map(|()| found)?) }
        }
    };
    let settings = Server::builder().max_hello(0);
    let server = TestServer::with(settings, keeper).await;
    let proxy = Proxy::start(server.address.port());
    let client = Client::new(vec![proxy.address().parse::<Address>().unwrap()]);
    let (session, mut events) = client.connect_with_events().await.unwrap();
    let largest = Bytes::from(vec![7; 4096]);
    for (leave, found) in
        [(largest.clone(), "none".into()), ("".into(), largest), ("".into(), "none".into())]
    {
        assert_eq!(session.call(leave).await.unwrap(), found);
        proxy.abandon(Fault::Cut);
        while !matches!(in_time("a failover", events.recv()).await, Some(Event::Resumed { .. })) {}
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_push_that_a_server_accepted_arrives_though_it_races_with_the_move() {
    let accepted = Arc::new(AtomicU32::new(0));
    let counter = accepted.clone();
    let only_first = Arc::new(Semaphore::new(1));
    let flood = move |session: Session| {
        let accepted = counter.clone();
        let is_first = only_first.try_acquire().map(|p| p.forget()).is_ok();
        tokio::spawn(async move {
            while is_first && session.push("news").await.is_ok() {
                accepted.fetch_add(1, Ordering::SeqCst);
            }
        });
        |request: Request| async { Ok(request.into_payload()) }
    };
    let servers = [TestServer::start(flood.clone()).await, TestServer::start(flood).await];
    let (session, events) = client_of(&servers).connect_with_events().await.unwrap();
    in_order(servers, &session)[0].stop.cancel();
    let pushes = events.take_while(|event| std::future::ready(matches!(event, Event::Push(_))));
    let arrived = in_time("the move", pushes.count()).await as u32;
    eventually_eq("the pushes", arrived, async || accepted.load(Ordering::SeqCst)).await;
}

#[tokio::test]
async fn a_rolling_restart_fails_no_request_and_runs_each_once_and_in_order() {
    let cluster = Cluster::shared().await;
    let scratch = tempfile::TempDir::new().unwrap();
    let journal = scratch.path().join("journal");
    // A drain then ends with its last move, however busy the machine is. The simulation holds it to the default.
    cluster.zklb("config set drain-timeout 1m").await.unwrap();
    let start = async |port| {
        let server =
            WorkServer::start(cluster.command("recording-server", journal.to_str().unwrap()), port)
                .await;
        server.logs("registered as").await;
        server
    };
    let mut servers = join_all([(); 4].map(|()| start(free_port().unwrap()))).await;
    let client = Client::new(cluster.service());
    let done = CancellationToken::new();
    let sessions = join_all((0..100).map(|_| tokio::spawn(count_up(client.clone(), done.clone()))));
    cluster.settles(&servers, 100).await;

    for server in &mut servers {
        server.signal(Signal::TERM);
        assert!(server.exit().await.success());
        *server = start(server.port).await;
        eventually("it to refill", async || server.count().await >= 20).await;
    }
    done.cancel();

    let mut ran = HashMap::<_, Vec<u32>>::new();
    let sessions = sessions.await;
    let journal = std::fs::read_to_string(&journal).unwrap();
    for (session, number) in journal.lines().map(|line| line.split_once(' ').unwrap()) {
        ran.entry(session).or_default().push(number.parse().unwrap());
    }
    let mut all_moves = 0;
    for (id, sent, moves) in sessions.into_iter().map(Result::unwrap) {
        assert_eq!(ran[id.to_string().as_str()], Vec::from_iter(0..sent));
        all_moves += moves;
    }
    assert!(all_moves >= 160, "{all_moves}");
}

/// Sends 0, 1, 2 and so on, and checks each reply and push. Returns the number of requests and of moves.
async fn count_up(client: Client, done: CancellationToken) -> (SessionId, u32, usize) {
    /// With no bound, a busy machine builds a backlog that outlasts the drain.
    const AHEAD: usize = 4;
    let (session, mut events) = client.connect_with_events().await.unwrap();
    let mut ticks = interval(Duration::from_millis(50));
    let mut replies = VecDeque::new();
    let mut sent = 0;
    let mut moves = 0;
    let mut check = async |(number, reply): (u32, Reply)| {
        assert_eq!(reply.await.unwrap(), number.to_string());
        loop {
            match events.recv().await.unwrap() {
                Event::Push(push) => break assert_eq!(push, number.to_string()),
                Event::Moved { .. } => moves += 1,
                other => panic!("{other:?}"),
            }
        }
    };
    while done.run_until_cancelled(ticks.tick()).await.is_some() {
        for _ in 0..2 {
            replies.push_back((sent, session.send(sent.to_string()).await));
            sent += 1;
        }
        while replies.len() > AHEAD {
            check(replies.pop_front().unwrap()).await;
        }
    }
    for reply in replies {
        check(reply).await;
    }
    (session.id(), sent, moves)
}
