//! Streamed replies, and typed methods behind a router.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use zklb_client::{CallError, Client, Event, Method, ReplyStream};
use zklb_server::testing::TestSession;
use zklb_server::{
    Builder, Bytes, Concurrent, Failure, Rejection, Request, Router, Server, Session, handler_fn,
    json,
};
use zklb_testkit::{Cluster, TestServer, eventually, eventually_eq, in_time};

const PART: usize = 64 << 10;

/// Counts the parts that have been made. Each open stream holds a clone.
type Made = Arc<AtomicUsize>;

/// The request is a number of parts, and then how the stream ends. Any other is echoed.
async fn export(made: Made, request: Request) -> Result<Bytes, Failure> {
    let line = String::from_utf8_lossy(request.payload()).into_owned();
    let Some((count, end)) =
        line.split_once(' ').map(|(count, end)| (count.parse(), end.to_owned()))
    else {
        return Ok(request.into_payload());
    };
    let count: usize = count?;
    let parts = stream::iter(0..count + usize::from(end != "whole")).map(move |number| {
        made.fetch_add(1, Ordering::Relaxed);
        match &*end {
            _ if number < count => Ok(vec![number as u8; PART]),
            "huge" => Ok(vec![0; 9 << 20]),
            "panic" => panic!("as asked"),
            _ => Err("the disk is gone"),
        }
    });
    request.stream(parts)
}

async fn exporter(settings: Builder, made: &Made, is_concurrent: bool) -> TestServer {
    let made = Arc::downgrade(made);
    let handler = move |request| export(made.upgrade().unwrap(), request);
    match is_concurrent {
        true => TestServer::with(settings, move |_| Concurrent::new(handler.clone(), 2)).await,
        false => TestServer::with(settings, move |_| handler.clone()).await,
    }
}

/// Reads to the end, and returns how many parts have come and how it has ended.
async fn read(stream: &mut ReplyStream) -> (usize, Result<(), CallError>) {
    for number in 0.. {
        match in_time("a part", stream.recv()).await {
            Ok(Some(part)) => assert!(part == vec![number as u8; PART]),
            end => return (number, end.map(drop)),
        }
    }
    unreachable!()
}

#[tokio::test]
async fn a_stream_waits_for_its_reader_holds_up_no_call_and_is_cancelled_when_dropped() {
    for is_concurrent in [false, true] {
        let made = Made::default();
        let server = exporter(Server::builder(), &made, is_concurrent).await;
        let session = Client::new(vec![server.address]).connect().await.unwrap();
        let mut unread = session.stream("500 whole").await.unwrap();
        eventually_eq("the parts made", 16, async || made.load(Ordering::Relaxed)).await;
        for _ in 0..300 {
            assert_eq!(session.call("echo").await.unwrap(), "echo");
        }
        assert_eq!(made.load(Ordering::Relaxed), 16);
        assert_eq!(read(&mut session.stream("40 whole").await.unwrap()).await, (40, Ok(())));
        assert_eq!(read(&mut unread).await, (500, Ok(())));

        let endless = session.stream("1000000000 whole").await.unwrap();
        assert_eq!(Arc::strong_count(&made), 2);
        drop(endless);
        eventually_eq("the open streams", 1, async || Arc::strong_count(&made)).await;
        in_time("the close", session.close()).await;
    }
}

#[tokio::test]
async fn a_stream_that_fails_never_ends_as_if_whole() {
    let made = Made::default();
    let server = exporter(Server::builder(), &made, false).await;
    let session = Client::new(vec![server.address]).connect().await.unwrap();
    let too_large = "a reply of 9437184 bytes is over the limit of 8388608";
    for (end, error) in [
        ("error", CallError::Failed("the disk is gone".into())),
        ("huge", CallError::Failed(too_large.into())),
        ("panic", CallError::Panicked),
    ] {
        let mut stream = session.stream(format!("3 {end}")).await.unwrap();
        assert_eq!(read(&mut stream).await, (3, Err(error.clone())));
        assert_eq!(stream.recv().await, Err(error));
    }
    assert!(matches!(session.call("3 whole").await, Err(CallError::BadRequest(_))));
    let plain: Vec<_> = session.stream("echo").await.unwrap().try_collect().await.unwrap();
    assert_eq!(plain, ["echo"]);

    let mut cut = session.stream("500 whole").await.unwrap();
    server.task.abort();
    assert_eq!(read(&mut cut).await.1, Err(CallError::Interrupted));
}

#[tokio::test]
async fn a_stream_lasts_through_a_drain_on_its_old_server_but_not_past_the_drain_timeout_of_a_stop()
{
    for is_concurrent in [false, true] {
        let cluster = Cluster::shared().await;
        let made = Made::default();
        let settings =
            Server::builder().register(cluster.service()).drain_timeout(Duration::from_secs(2));
        let first = exporter(settings.clone(), &made, is_concurrent).await;
        let (session, mut events) =
            Client::new(cluster.service()).connect_with_events().await.unwrap();
        let mut drained = session.stream("200 whole").await.unwrap();
        let mut stopped = session.stream("200 whole").await.unwrap();
        let _second = exporter(settings, &made, is_concurrent).await;
        cluster.has_children(&cluster.folder(), 2).await;

        cluster.zklb(&format!("drain {}", first.address)).await.unwrap();
        assert!(matches!(in_time("the move", events.recv()).await, Some(Event::Moved { .. })));
        assert_eq!(session.call("echo").await.unwrap(), "echo");
        let is_finishing = async || cluster.zklb("status").await.unwrap().contains("1 finishing");
        eventually("the drain to wait for the streams", is_finishing).await;
        assert_eq!(read(&mut drained).await, (200, Ok(())));

        first.stop.cancel();
        in_time("the stop", first.task).await.unwrap();
        assert_eq!(read(&mut stopped).await, (16, Err(CallError::Interrupted)));
    }
}

#[derive(Deserialize, Serialize)]
struct Divide(i32, i32);

impl Method for Divide {
    const NAME: &str = "divide";
    type Reply = i32;
}

#[derive(Deserialize, Serialize)]
struct CountTo(u32);

impl Method for CountTo {
    const NAME: &str = "count-to";
    type Reply = u32;
}

async fn divide(session: Session, Divide(a, b): Divide, _: Request) -> anyhow::Result<i32> {
    ensure!(a >= 0, Rejection::bad_request("it is negative"));
    session.try_push(json(&(a, b))?)?;
    a.checked_div(b).context("cannot divide by zero")
}

async fn count_to(
    _: Session,
    CountTo(last): CountTo,
    _: Request,
) -> Result<impl Stream<Item = Result<u32, Failure>>, Failure> {
    Ok(stream::iter(1..=last).map(Ok))
}

#[tokio::test]
async fn a_router_gives_each_method_its_own_types_and_takes_any_error() {
    let router = Router::new().route(divide).route_stream(count_to);
    let server = TestServer::start(move |session| router.with(session)).await;
    let (session, mut events) =
        Client::new(vec![server.address]).connect_with_events().await.unwrap();
    assert_eq!(session.invoke(&Divide(6, 3)).await, Ok(2));
    assert_eq!(events.recv_typed().await, Some(Ok(Event::Push((6, 3)))));
    assert_eq!(
        session.invoke(&Divide(6, 0)).await,
        Err(CallError::Failed("cannot divide by zero".into()))
    );
    assert!(matches!(events.recv_typed::<String>().await, Some(Err(CallError::BadReply(_)))));
    assert_eq!(
        session.invoke(&Divide(-6, 3)).await,
        Err(CallError::BadRequest("it is negative".into()))
    );
    assert_eq!(
        session.call("[6, 3]").await,
        Err(CallError::BadRequest("the request names no method, as a typed call does".into()))
    );
    let numbers = session.invoke_stream(&CountTo(3)).await.unwrap();
    assert_eq!(numbers.try_collect::<Vec<_>>().await.unwrap(), [1, 2, 3]);
}

#[tokio::test]
async fn handlers_can_be_tested_with_no_socket() {
    let mut client = TestSession::new();
    let mut handler = Router::new().route(divide).route_stream(count_to).with(client.session());
    assert_eq!(client.invoke(&mut handler, &Divide(6, 3)).await.unwrap(), 2);
    assert_eq!(client.take_pushes(), ["[6,3]"]);
    let numbers = client.invoke_stream(&mut handler, &CountTo(2)).await.unwrap();
    assert_eq!(numbers.try_collect::<Vec<_>>().await.unwrap(), [1, 2]);

    let mut parse = handler_fn(async |request: Request| {
        anyhow::Ok(str::from_utf8(request.payload())?.parse::<u8>().context("no byte")?.to_string())
    });
    assert_eq!(client.call(&mut parse, "07").await.unwrap(), "7");
    assert_eq!(client.call(&mut parse, "x").await.unwrap_err().to_string(), "no byte");
}
