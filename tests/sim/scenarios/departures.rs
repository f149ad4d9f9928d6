//! Acceptors that ask their clients to leave by themselves, in MQTT, whose frames are the simplest to write.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::spawn_local;
use tokio::time::sleep;
use zklb_client::Connector;
use zklb_server::{Acceptor, Address, StreamProtocol};
use zklb_sim::{Cluster, Host, eventually, spread};

use crate::{QUIET, ms, on_a_lan};

const CONNACK: &[u8] = b"\x20\x03\0\0\0";
const PUBLISH: &[u8] = b"\x30\x06\0\x01t\0hi";
const DISCONNECT: u8 = 0xe0;

/// Answers each byte with a message, which it writes in two parts from a task of its own.
async fn broker_with(cluster: &Cluster, has_consent: bool) -> Host {
    let host = cluster.host("broker");
    let settings = cluster.settings().advertise(host.ip.into(), None);
    let settings = settings.stream_protocol(StreamProtocol::Mqtt).rebalance_streams(has_consent);
    host.start(async move {
        let mut acceptor = Acceptor::bind(settings, Cluster::PORT).await.unwrap();
        while let Some(stream) = acceptor.accept().await {
            let (mut input, mut output) = tokio::io::split(stream);
            let (ask, mut asked) = tokio::sync::mpsc::unbounded_channel();
            spawn_local(
                async move { while input.read_u8().await.is_ok() && ask.send(()).is_ok() {} },
            );
            spawn_local(async move {
                output.write_all(CONNACK).await?;
                while asked.recv().await.is_some() {
                    output.write_all(&PUBLISH[..3]).await?;
                    sleep(ms(5)).await;
                    output.write_all(&PUBLISH[3..]).await?;
                }
                std::io::Result::Ok(())
            });
        }
    });
    eventually("its record", || !cluster.published(&host).is_empty()).await;
    host
}

async fn broker(cluster: &Cluster) -> Host {
    broker_with(cluster, true).await
}

/// The ids of the clients that have been asked to leave, once for each time.
type Moves = Rc<RefCell<Vec<usize>>>;

/// Clients that reconnect after 1 to 3 s. Those that are `busy` never pause between messages.
fn clients(connector: &Connector, ids: Range<usize>, is_busy: bool, moves: &Moves) {
    for id in ids {
        let connector = connector.clone();
        let moves = moves.clone();
        spawn_local(async move {
            loop {
                let mut stream = connector.connect().await.unwrap();
                loop {
                    let kind = stream.read_u8().await.unwrap();
                    let length = stream.read_u8().await.unwrap();
                    let mut packet = [&[kind, length], &vec![0; length.into()][..]].concat();
                    stream.read_exact(&mut packet[2..]).await.unwrap();
                    if kind == DISCONNECT {
                        break;
                    }
                    assert!([CONNACK, PUBLISH].contains(&&packet[..]));
                    if is_busy {
                        sleep(ms(30)).await;
                        stream.write_u8(0).await.unwrap();
                    }
                }
                assert_eq!(stream.read(&mut [0]).await.unwrap(), 0);
                drop(stream);
                moves.borrow_mut().push(id);
                sleep(ms(fastrand::u64(1000..3000))).await;
            }
        });
    }
}

fn counts(cluster: &Cluster, brokers: &[Host]) -> Vec<u32> {
    brokers.iter().map(|broker| cluster.published(broker)[0]).collect()
}

#[test]
fn only_the_excess_is_asked_the_quiet_first_and_the_busy_between_two_messages() {
    on_a_lan(async |cluster| {
        let mut brokers = vec![broker(&cluster).await];
        let connector = Connector::new(cluster.service());
        let moves = Moves::default();
        clients(&connector, 0..12, true, &moves);
        clients(&connector, 12..24, false, &moves);
        sleep(ms(5000)).await;
        brokers.push(broker(&cluster).await);
        sleep(ms(8000)).await;
        let mut first = moves.take();
        first.sort_unstable();
        assert_eq!((first, counts(&cluster, &brokers)), (Vec::from_iter(12..24), vec![12, 12]));

        clients(&connector, 24..48, true, &moves);
        sleep(ms(20_000)).await;
        assert!(moves.take().is_empty());
        brokers.push(broker(&cluster).await);
        sleep(ms(10_000)).await;
        let mut second = moves.take();
        second.sort_unstable();
        second.dedup();
        assert_eq!((second.len(), spread(&counts(&cluster, &brokers))), (16, 0));
    });
}

#[test]
fn without_consent_nobody_is_asked_for_the_sake_of_balance() {
    on_a_lan(async |cluster| {
        let mut brokers = vec![broker_with(&cluster, false).await];
        let moves = Moves::default();
        clients(&Connector::new(cluster.service()), 0..24, false, &moves);
        sleep(ms(5000)).await;
        brokers.push(broker_with(&cluster, false).await);
        sleep(QUIET * 6).await;
        assert_eq!((moves.take(), counts(&cluster, &brokers)), (vec![], vec![24, 0]));
    });
}

#[test]
fn clients_that_always_come_back_are_soon_left_alone() {
    on_a_lan(async |cluster| {
        let brokers = [broker(&cluster).await, broker(&cluster).await];
        let only = Address::from(std::net::SocketAddr::new(brokers[0].ip, Cluster::PORT));
        let moves = Moves::default();
        clients(&Connector::new(vec![only]), 0..40, false, &moves);
        sleep(QUIET * 6).await;
        moves.take();
        sleep(QUIET * 6).await;
        assert!(moves.borrow().len() <= 40, "{}", moves.borrow().len());
    });
}
