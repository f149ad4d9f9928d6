//! A `Connector`'s streams on `Acceptor`s.

use std::io::ErrorKind;
use std::rc::Rc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use zklb_client::Connector;
use zklb_registry::{Drain, DrainOrder, Folder, Registry};
use zklb_server::{Acceptor, Builder};
use zklb_sim::{Cluster, Host, Network, Partition, eventually, eventually_eq, in_time, spread};

use crate::{QUIET, ms, on_a_lan, with_seeds};

/// What a server's streams do about requests to leave.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OnLeave {
    Leave,
    Ignore,
    NeverListen,
}

/// Greets each stream with a byte, and holds it until its client hangs up.
struct Greeter {
    host: Host,
    stop: CancellationToken,
    streams: Rc<()>,
}

impl Greeter {
    async fn start(cluster: &Cluster, settings: Builder, on_leave: OnLeave) -> Self {
        let greeter = Self {
            host: cluster.host("acceptor"),
            stop: CancellationToken::new(),
            streams: Rc::new(()),
        };
        let settings = settings.advertise(greeter.host.ip.into(), None);
        let stop = greeter.stop.clone();
        let streams = Rc::downgrade(&greeter.streams);
        greeter.host.start(async move {
            let mut acceptor = Acceptor::bind(settings, Cluster::PORT).await.unwrap();
            acceptor.stop_on(stop.cancelled_owned());
            while let Some(mut stream) = acceptor.accept().await {
                let counted = streams.upgrade();
                let asked = (on_leave != OnLeave::NeverListen).then(|| stream.asked_to_leave());
                spawn_local(async move {
                    let _counted = counted;
                    tokio::select! {
                        _ = async { stream.write_u8(1).await.and(stream.read_u8().await) } => {}
                        () = async { asked.unwrap().await }, if on_leave == OnLeave::Leave => {}
                    }
                });
            }
        });
        eventually("its record", || !cluster.published(&greeter.host).is_empty()).await;
        greeter
    }

    fn count(&self) -> u32 {
        Rc::strong_count(&self.streams) as u32 - 1
    }
}

fn counts(greeters: &[Greeter]) -> Vec<u32> {
    greeters.iter().map(Greeter::count).collect()
}

/// Keeps `count` streams open, each of which must be greeted. Returns a count of the streams that have ended.
fn hold(connector: &Connector, count: usize) -> Rc<std::cell::Cell<u32>> {
    let ended = Rc::<std::cell::Cell<u32>>::default();
    for _ in 0..count {
        let connector = connector.clone();
        let ended = ended.clone();
        spawn_local(async move {
            loop {
                let mut stream = connector.connect().await.unwrap();
                stream.read_u8().await.expect("a stream that opened was turned away");
                stream.read_u8().await.unwrap_err();
                ended.set(ended.get() + 1);
            }
        });
    }
    ended
}

#[test]
fn streams_that_leave_when_asked_follow_a_join_and_a_stop_and_are_otherwise_left_alone() {
    on_a_lan(async |cluster| {
        let start = || Greeter::start(&cluster, cluster.settings(), OnLeave::Leave);
        let mut servers = vec![start().await, start().await, start().await];
        let ended = hold(&Connector::new(cluster.service()), 120);
        sleep(QUIET).await;
        assert_eq!((counts(&servers), ended.get()), (vec![40; 3], 0));

        servers.push(start().await);
        sleep(QUIET).await;
        assert!(
            spread(&counts(&servers)) <= 2 && ended.get() <= 33,
            "{:?}, {ended:?}",
            counts(&servers)
        );

        let leaving = servers.pop().unwrap();
        leaving.stop.cancel();
        timeout(ms(1000), eventually("it to exit", || !leaving.host.is_running())).await.unwrap();
        sleep(QUIET).await;
        let counts = counts(&servers);
        let before = ended.get();
        assert!(counts.iter().sum::<u32>() == 120 && spread(&counts) <= 2, "{counts:?}");
        sleep(QUIET).await;
        assert_eq!(ended.get(), before);
    });
}

/// It is too far from ZooKeeper for a pick to wait for fresh records, and a drained server would reset it.
#[test]
fn an_idle_connector_hears_of_a_drain() {
    with_seeds(0..3, Network { latency: ms(20), ..Network::LAN }, async |cluster| {
        let start = || Greeter::start(&cluster, cluster.settings(), OnLeave::Leave);
        let servers = [start().await, start().await];
        let connector = Connector::new(cluster.service());
        sleep(QUIET).await;
        let registry = Registry::open(cluster.service());
        let first = Folder::new(&registry).read().await.unwrap().entries()[0].id.clone();
        Drain::of(&registry, &first).unwrap().order(DrainOrder::new(None)).await.unwrap();
        sleep(QUIET).await;

        hold(&connector, 10);
        sleep(QUIET).await;
        assert_eq!(counts(&servers), [0, 10]);
    });
}

#[test]
fn streams_that_do_not_leave_stay_through_a_join_and_are_cut_at_the_drain_timeout() {
    for on_leave in [OnLeave::Ignore, OnLeave::NeverListen] {
        on_a_lan(async move |cluster| {
            let old =
                Greeter::start(&cluster, cluster.settings().drain_timeout(ms(4000)), on_leave)
                    .await;
            let ended = hold(&Connector::new(cluster.service()), 20);
            eventually_eq("the streams", 20, || old.count()).await;
            let new = Greeter::start(&cluster, cluster.settings(), on_leave).await;
            sleep(QUIET).await;
            assert_eq!((old.count(), new.count()), (20, 0));

            old.stop.cancel();
            sleep(ms(3900)).await;
            assert_eq!(ended.get(), 0);
            sleep(ms(200)).await;
            assert_eq!((old.host.is_running(), new.count()), (false, 20));
        });
    }
}

#[test]
fn a_stream_fails_only_once_its_server_is_both_unlisted_and_unreachable() {
    on_a_lan(async |cluster| {
        let server = Greeter::start(&cluster, cluster.settings(), OnLeave::Leave).await;
        // The connector is dropped at once, which must not end the checks.
        let mut stream = Connector::new(cluster.service()).connect().await.unwrap();
        stream.read_u8().await.unwrap();
        for peer in [cluster.zk.ip, cluster.world.own_ip] {
            cluster.world.partition(server.host.ip, peer, Partition::Both);
            assert!(timeout(QUIET, stream.read_u8()).await.is_err());
            cluster.world.heal(server.host.ip, peer);
            eventually("its record", || cluster.published(&server.host) == [1]).await;
        }

        let began = Instant::now();
        server.host.pause();
        let error = in_time("the error", stream.read_u8()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionAborted);
        assert!(began.elapsed() < ms(13_000), "{:?}", began.elapsed());
    });
}

#[test]
fn a_leaders_streams_are_cut_before_the_standby_is_listed() {
    on_a_lan(async |cluster| {
        let leader =
            Greeter::start(&cluster, cluster.settings().ha(true), OnLeave::NeverListen).await;
        let mut stream = Connector::new(cluster.service()).connect().await.unwrap();
        stream.read_u8().await.unwrap();

        cluster.world.partition(leader.host.ip, cluster.zk.ip, Partition::Both);
        let _standby =
            Greeter::start(&cluster, cluster.settings().ha(true), OnLeave::NeverListen).await;
        assert_eq!(leader.count(), 0);
        assert!(stream.read_u8().await.is_err());
    });
}

#[test]
fn a_slow_reader_gets_all_that_a_server_sent_before_it_stopped() {
    on_a_lan(async |cluster| {
        let server = Greeter::start(&cluster, cluster.settings(), OnLeave::Leave).await;
        let mut stream = Connector::new(cluster.service()).connect().await.unwrap();
        server.stop.cancel();
        sleep(QUIET).await;

        let mut answer = Vec::new();
        stream.read_to_end(&mut answer).await.unwrap();
        assert_eq!(answer, [1]);
        // It is the server's reset that fails a write, since a refused dial says nothing of open streams.
        let _ = stream.write_u8(0).await;
        sleep(ms(10)).await;
        assert_eq!(stream.write_u8(0).await.unwrap_err().kind(), ErrorKind::BrokenPipe);
    });
}

/// The lease ends before the session does, so the old leader's node goes only when its leadership is dropped.
#[test]
fn a_stream_that_the_application_keeps_does_not_keep_a_lost_leadership() {
    on_a_lan(async |cluster| {
        let own = cluster.world.own_ip;
        let mut acceptor =
            Acceptor::bind(cluster.settings().ha(true).advertise(own.into(), None), Cluster::PORT)
                .await
                .unwrap();
        let connector = Connector::new(cluster.service());
        let (_near, kept) = tokio::join!(connector.connect(), acceptor.accept());
        let mut kept = kept.unwrap();

        cluster.world.partition(own, cluster.zk.ip, Partition::Inbound);
        in_time("the lease to end", kept.asked_to_leave()).await;
        cluster.world.heal(own, cluster.zk.ip);
        sleep(QUIET).await;
        let (_near, next) =
            in_time("a later term", async { tokio::join!(connector.connect(), acceptor.accept()) })
                .await;
        assert!(next.unwrap().term() > kept.term());
        assert_eq!(kept.read_u8().await.unwrap_err().kind(), ErrorKind::ConnectionAborted);
    });
}

#[test]
fn a_plain_server_that_vanishes_from_the_list_is_dialled_for_five_seconds_more() {
    on_a_lan(async |cluster| {
        let server = Greeter::start(&cluster, cluster.settings(), OnLeave::Leave).await;
        let connector = Connector::new(cluster.service());
        eventually("the list", || !connector.streams_by_server().is_empty()).await;
        cluster.world.partition(server.host.ip, cluster.zk.ip, Partition::Both);
        eventually("an empty list", || connector.streams_by_server().is_empty()).await;

        sleep(ms(4500)).await;
        // A stream that opens now may have met any program, so it does not prolong the time.
        let _late = connector.connect().await.unwrap();
        sleep(ms(600)).await;
        connector.connect().await.unwrap_err();
    });
}
