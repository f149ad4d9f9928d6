//! Judging a plain program: when it is avoided or withdrawn, and when its streams are left alone.

mod checks;
mod outages;

use std::io::{self, Read, Write};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use zklb_client::{Address, BreakerState, Connector};
use zklb_localzk::free_port;
use zklb_testkit::{
    Cluster, Greeter, ListenerProcess, Process, Program, Signal, eventually, eventually_eq, in_time,
};

use crate::programs::{ping, ping_on};
use crate::streams::echoes;

const QUICKLY: &str = "--check-interval 50ms --check-timeout 300ms";

/// A sidecar of the kind `--observe` or `--forward`.
async fn sidecar(cluster: &Cluster, kind: &str, port: u16, flags: &str) -> Process {
    let own_port = if kind == "--forward" { "--port 0" } else { "" };
    let mut command = cluster.command("work-server", &format!("{kind} {port} {own_port} {flags}"));
    let sidecar = Process::spawn(&mut command);
    sidecar.logs("registered as").await;
    sidecar
}

/// How a program stops taking connections, while it finishes what it has begun.
#[derive(Clone, Copy)]
enum Stop {
    ClosesItsPort,
    LetsItsBacklogFill,
}

async fn a_call_outlasts(kind: &str, stop: Stop) {
    let cluster = Cluster::shared().await;
    let port = free_port().unwrap();
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], port).into()).unwrap();
    let program = socket.listen(1).unwrap();
    let sidecar = sidecar(&cluster, kind, port, QUICKLY).await;
    let listener = cluster.listener("--heartbeat 100ms").await;
    let mut client = TcpStream::connect(("127.0.0.1", listener.port)).await.unwrap();
    let (mut call, _) = in_time("the call", program.accept()).await.unwrap();

    let _backlog = match stop {
        Stop::ClosesItsPort => {
            drop(program);
            None
        }
        Stop::LetsItsBacklogFill => {
            Some([(); 2].map(|()| std::net::TcpStream::connect(("127.0.0.1", port)).unwrap()))
        }
    };
    sidecar.logs("is down").await;
    // Long enough for a check to time out, and then for keepalive to give up a peer that is gone.
    sleep(Duration::from_secs(7)).await;
    call.write_u8(42).await.unwrap();
    assert_eq!(in_time("the answer", client.read_u8()).await.unwrap(), 42);
}

#[tokio::test]
async fn a_program_that_takes_no_more_connections_keeps_those_that_it_has() {
    let cases = ["--observe", "--forward"].map(|kind| {
        [Stop::ClosesItsPort, Stop::LetsItsBacklogFill].map(|stop| a_call_outlasts(kind, stop))
    });
    futures_util::future::join_all(cases.into_iter().flatten()).await;
}

/// Three Redis servers. The first has no room for any client besides the one that is returned.
async fn redis_with_one_full() -> ([Program; 3], TcpStream) {
    let programs = [Program::redis().await, Program::redis().await, Program::redis().await];
    let mut holder = ping(programs[0].port).await.unwrap();
    set_max_clients(&mut holder, 1).await;
    (programs, holder)
}

async fn set_max_clients(redis: &mut TcpStream, count: u32) {
    redis.write_all(format!("CONFIG SET maxclients {count}\r\n").as_bytes()).await.unwrap();
    redis.read_exact(&mut [0; 5]).await.unwrap();
}

/// Opens 100 streams one after the other, and returns those that were served. Hang-ups count against a server only once
/// another does better, so the 100 begin with the first that is served.
async fn served_of_100<S>(open: impl AsyncFn() -> io::Result<S>) -> Vec<S> {
    let mut streams = Vec::new();
    for _ in 0..50 {
        streams.extend(open().await);
        if !streams.is_empty() {
            break;
        }
    }
    for _ in 1..100 {
        streams.extend(open().await);
    }
    streams
}

#[tokio::test]
async fn a_full_redis_is_soon_avoided_in_every_mode_and_used_again_once_it_has_room() {
    for mode in ["--observe", "--forward", "--servers"] {
        let cluster = Cluster::shared().await;
        let (programs, mut holder) = redis_with_one_full().await;
        let mut sidecars = Vec::new();
        let flags = "--breaker-pause 2s";
        let listener = if mode == "--servers" {
            ListenerProcess::fixed(&programs.each_ref().map(Program::address).join(","), flags)
                .await
        } else {
            for program in &programs {
                sidecars.push(sidecar(&cluster, mode, program.port, "").await);
            }
            cluster.listener(flags).await
        };
        let mut streams = served_of_100(async || ping(listener.port).await).await;
        assert!(streams.len() > 90, "{mode}: {}", streams.len());
        listener.logs("hangs up at once").await;

        set_max_clients(&mut holder, 100).await;
        eventually("its trial", async || {
            streams.push(ping(listener.port).await.unwrap());
            listener.stderr().contains("has closed")
        })
        .await;
    }
}

#[tokio::test]
async fn a_connector_avoids_a_full_redis_too() {
    let (programs, _holder) = redis_with_one_full().await;
    let connector =
        Connector::new(Vec::from_iter(programs.iter().map(|it| it.address().parse().unwrap())));
    let streams = served_of_100(async || ping_on(connector.connect().await.unwrap()).await).await;
    assert!(streams.len() > 90, "{}", streams.len());
    assert_eq!(
        connector.breakers().iter().filter(|(_, it)| *it != BreakerState::Closed).count(),
        1
    );
}

/// Answers a request with an error, and takes a moment to close its socket with the request unread.
async fn slow_to_hang_up() -> (u16, AbortOnDropHandle<()>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let serve = async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let _ = stream.peek(&mut [0]).await;
            let _ = stream.write_all(b"-ERR max number of clients reached\r\n").await;
            sleep(Duration::from_millis(5)).await;
        }
    };
    (port, AbortOnDropHandle::new(tokio::spawn(serve)))
}

#[tokio::test]
async fn a_full_program_is_avoided_though_each_client_leaves_before_it_hangs_up() {
    let (full, _serving) = slow_to_hang_up().await;
    let redis = Program::redis().await;
    let servers = [format!("127.0.0.1:{full}"), redis.address()];
    let listener = ListenerProcess::fixed(&servers.join(","), "").await;
    let connector = Connector::new(Vec::from_iter(servers.iter().map(|it| it.parse().unwrap())));
    let relayed = served_of_100(async || ping(listener.port).await).await;
    let direct = served_of_100(async || ping_on(connector.connect().await.unwrap()).await).await;
    assert!(relayed.len() > 90 && direct.len() > 90, "{}, {}", relayed.len(), direct.len());
}

/// Answers a ping, and resets the connection once its client has ended it.
async fn abrupt_program() -> (Address, AbortOnDropHandle<()>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string().parse().unwrap();
    let serve = async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            stream.set_zero_linger().unwrap();
            while let Ok(1..) = stream.read(&mut [0; 16]).await {
                let _ = stream.write_all(b"+PONG\r\n").await;
            }
        }
    };
    (address, AbortOnDropHandle::new(tokio::spawn(serve)))
}

#[tokio::test]
async fn programs_that_all_close_by_a_reset_all_stay_in_use() {
    let programs = [abrupt_program().await, abrupt_program().await];
    let connector = Connector::new(Vec::from_iter(programs.iter().map(|it| it.0.clone())));
    // A second request proves one of them.
    ping_on(ping_on(connector.connect().await.unwrap()).await.unwrap()).await.unwrap();
    let exchange = async || {
        ping_on(connector.connect().await.unwrap()).await.unwrap();
        sleep(Duration::from_millis(30)).await;
    };
    for _ in 0..20 {
        exchange().await;
    }
    eventually("both being in use", async || {
        exchange().await;
        connector.breakers().iter().all(|(_, state)| *state == BreakerState::Closed)
    })
    .await;
}

#[tokio::test]
async fn a_program_sees_the_end_of_a_dropped_stream_though_no_task_runs() {
    let program = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let connector =
        Connector::new(vec![program.local_addr().unwrap().to_string().parse().unwrap()]);
    let mut stream = connector.connect().await.unwrap();
    let (mut accepted, _) = program.accept().unwrap();
    stream.write_u8(1).await.unwrap();
    accepted.read_exact(&mut [0]).unwrap();
    accepted.write_all(&[2]).unwrap();
    stream.read_u8().await.unwrap();
    drop(stream);
    accepted.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    assert_eq!(accepted.read(&mut [0]).unwrap(), 0);
}

/// Writes its port and hangs up, at once or after it has read a byte.
async fn brief_program(reads: bool) -> (u16, AbortOnDropHandle<()>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let serve = async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            if !reads || stream.read_u8().await.is_ok() {
                let _ = stream.write_u16(port).await;
            }
        }
    };
    (port, AbortOnDropHandle::new(tokio::spawn(serve)))
}

#[tokio::test]
async fn short_exchanges_are_no_fault() {
    for (kind, asks) in
        [("--observe", true), ("--forward", true), ("--observe", false), ("--forward", false)]
    {
        let cluster = Cluster::shared().await;
        let programs = [brief_program(asks).await, brief_program(asks).await];
        let _sidecars = futures_util::future::join_all(
            programs.iter().map(|(port, _)| sidecar(&cluster, kind, *port, "")),
        )
        .await;
        let listener = cluster.listener("").await;
        for _ in 0..200 {
            let mut stream = TcpStream::connect(("127.0.0.1", listener.port)).await.unwrap();
            stream.write_all(&[0][..usize::from(asks)]).await.unwrap();
            assert_eq!(stream.read_to_end(&mut Vec::new()).await.unwrap(), 2);
        }
        assert!(!listener.stderr().contains("hangs up"), "{kind}, {asks}");
    }
}

#[tokio::test]
async fn the_program_never_sees_the_default_check() {
    let cluster = Cluster::shared().await;
    let program = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = program.local_addr().unwrap().port();
    let _observer = cluster.observe(port, "").await;
    let _forwarder = cluster.forward(port, "--proxy-protocol").await;
    let only = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    assert_eq!(program.accept().await.unwrap().1, only.local_addr().unwrap());
}

#[tokio::test]
async fn a_program_must_pass_as_often_as_asked_and_stay_well_for_longer_if_it_keeps_failing() {
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let port = program.port;
    let observer = cluster.observe(port, &format!("{QUICKLY} --check-passes 3")).await;
    drop(program);
    observer.logs("withdrawn until it passes 3 checks in a row").await;
    let program = Greeter::on("127.0.0.1", port).await;
    eventually_eq("its listings", 2, async || observer.stderr().matches("is up").count()).await;
    drop(program);
    observer.logs("withdrawn until it has passed its checks for 2s").await;
}

#[tokio::test]
async fn an_observer_that_is_out_of_descriptors_does_not_withdraw_its_program() {
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let observer = cluster.observe(program.port, QUICKLY).await;
    Process::run(&format!("prlimit --pid {} --nofile=3:", observer.pid().as_raw_nonzero())).await;
    observer.logs("so its health stays as it was").await;
    sleep(Duration::from_millis(500)).await;
    assert!(!observer.stderr().contains("is down") && cluster.records().await.len() == 1);
}

#[tokio::test]
async fn the_only_program_is_used_while_its_observer_stops_but_not_while_it_is_drained_or_unlisted()
{
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let mut observer = cluster.observe(program.port, "--drain-timeout 1h").await;
    let listener = cluster.listener("--connect-timeout 1s").await;
    let mut first = listener.open(1).await;
    let is_refused = async || zklb_testkit::greeted(listener.port).await.is_err();
    let is_draining = async || cluster.records().await[0].0["enabled"] == false;

    cluster.zklb(&format!("drain 127.0.0.1:{} --force", program.port)).await.unwrap();
    eventually("the drain", is_refused).await;
    cluster.zklb(&format!("undrain 127.0.0.1:{}", program.port)).await.unwrap();
    eventually_eq("the drain", false, is_draining).await;

    observer.signal(Signal::TERM);
    eventually("the stop", is_draining).await;
    let newcomer = cluster.listener("--connect-timeout 1s").await;
    drop((listener.open(1).await, newcomer.open(1).await));
    echoes(&mut first[0].1).await;
    drop(first);
    assert!(observer.exit().await.success());
    eventually("the end of the last resort", is_refused).await;

    let patient = cluster.listener("--connect-timeout 1m").await;
    tokio::join!(patient.open(1), cluster.observe(program.port, ""));
}
