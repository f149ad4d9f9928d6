//! Each way of ending is played twice, with and without a relay, and must look the same.

use std::fmt::Display;
use std::num::NonZeroUsize;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use zklb_log::access::Arrival;
use zklb_net::sys::Transport;
use zklb_net::tls::{ClientTls, ServerTls};
use zklb_testkit::Pki;

use super::*;
use crate::relay::jobs::OwnedJobs;
use crate::relay::threads::RelayThreads;

#[derive(Clone, Copy, Debug)]
enum Step {
    Send(usize),
    /// Sends until the peer has stopped taking bytes.
    Flood,
    /// Waits for input, and leaves it unread.
    Peek,
    EndOutput,
    Close,
    Reset,
    Urgent,
    Read(usize),
    ReadAll,
    SendUntilFailure,
    AwaitFailure,
}

use Step::*;

/// The bytes that a step read, and the error that it met.
type Seen = (usize, Option<ErrorKind>);

async fn connected() -> [TcpStream; 2] {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    [near, listener.accept().await.unwrap().0]
}

/// It holds while the test has its clone.
impl Guard for Arc<()> {
    fn cause_to_reset(&self) -> Option<Ending> {
        (Arc::strong_count(self) == 1).then_some(Ending::ServerDead)
    }

    fn route(&self) -> (&str, &dyn Display) {
        ("", &"")
    }
}

async fn secured((client, server): &(ClientTls, ServerTls)) -> [Transport; 2] {
    let [near, far] = connected().await;
    let (near, far) = tokio::join!(
        zklb_net::tls::connect(client, "127.0.0.1", near),
        zklb_net::tls::accept(server, &[], far, drop)
    );
    [near.unwrap(), far.unwrap()]
}

fn join(threads: &OwnedJobs, ends: [Transport; 2]) -> Arc<()> {
    let [client, server] = ends.map(|end| (End::from_tokio(end).unwrap(), Bytes::new()));
    let guard = Arc::new(());
    let history = History::new(Arrival::now(client.0.socket.local_addr().unwrap()));
    threads.jobs.start(Relay::new(client, server, history, Relaying::default(), guard.clone()));
    guard
}

/// Through two relays with TLS between them.
async fn tunnelled(
    threads: &OwnedJobs,
    tls: &(ClientTls, ServerTls),
) -> ([TcpStream; 2], [Arc<()>; 2]) {
    let [client, near] = connected().await;
    let [out, into] = secured(tls).await;
    let [far, server] = connected().await;
    let hops = [[Transport::Plain(near), out], [into, Transport::Plain(far)]];
    ([client, server], hops.map(|ends| join(threads, ends)))
}

async fn relayed(threads: &OwnedJobs) -> ([TcpStream; 2], Arc<()>) {
    let [client, near] = connected().await;
    let [far, server] = connected().await;
    ([client, server], join(threads, [near, far].map(Transport::Plain)))
}

async fn until(condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            sleep(Duration::from_millis(5)).await;
        }
    };
    timeout(Duration::from_secs(60), wait).await.unwrap();
}

fn one_thread() -> OwnedJobs {
    OwnedJobs::new(RelayThreads::start(NonZeroUsize::MIN).unwrap())
}

async fn take(step: Step, peer: &mut Option<TcpStream>) -> Option<Seen> {
    let socket = peer.as_mut().unwrap();
    match step {
        Send(size) => socket.write_all(&vec![7; size]).await.unwrap(),
        Flood => {
            while timeout(Duration::from_millis(200), socket.write(&[7; 1 << 16])).await.is_ok() {}
        }
        Peek => drop(socket.peek(&mut [0]).await.unwrap()),
        EndOutput => socket.shutdown().await.unwrap(),
        Close => *peer = None,
        Reset => peer.take().unwrap().set_zero_linger().unwrap(),
        ReadAll => {
            let mut bytes = Vec::new();
            let error = socket.read_to_end(&mut bytes).await.err();
            return Some((bytes.len(), error.map(|error| error.kind())));
        }
        SendUntilFailure => loop {
            if let Err(error) = socket.write_all(&[7; 1000]).await {
                return Some((0, Some(error.kind())));
            }
        },
        AwaitFailure => {
            socket.ready(Interest::ERROR).await.unwrap();
            return Some((0, socket.take_error().unwrap().map(|error| error.kind())));
        }
        Urgent => drop(socket2::SockRef::from(&*socket).send_out_of_band(b"!").unwrap()),
        Read(size) => return Some((socket.read_exact(&mut vec![0; size]).await.unwrap(), None)),
    }
    None
}

async fn play(script: &[(usize, Step)], peers: [TcpStream; 2]) -> Vec<Seen> {
    let mut peers = peers.map(Some);
    let mut seen = Vec::new();
    for &(peer, step) in script {
        let taken = timeout(Duration::from_secs(60), take(step, &mut peers[peer])).await;
        seen.extend(taken.unwrap_or_else(|_| panic!("{step:?} hangs in {script:?}")));
    }
    seen
}

#[tokio::test]
async fn every_ending_looks_as_it_does_without_a_relay() {
    let threads = one_thread();
    let tls = Pki::default().sides();
    for (a, b) in [(0, 1), (1, 0)] {
        let scripts: &[&[_]] = &[
            &[(a, Close), (b, ReadAll)],
            &[
                (a, Send(9)),
                (a, EndOutput),
                (b, ReadAll),
                (b, Send(40_000)),
                (b, Close),
                (a, ReadAll),
            ],
            &[(a, EndOutput), (b, EndOutput), (a, ReadAll), (b, ReadAll)],
            &[(a, Send(9)), (a, Close), (b, ReadAll), (b, SendUntilFailure)],
            &[(a, Reset), (b, ReadAll)],
            &[(a, Send(20_000)), (a, Reset), (b, ReadAll)],
            &[(b, Send(9)), (a, Peek), (a, Send(100)), (a, Close), (b, ReadAll)],
            &[(b, Flood), (a, Send(100)), (a, Close), (b, ReadAll)],
            &[(a, EndOutput), (b, ReadAll), (a, Reset), (b, AwaitFailure)],
            &[(a, EndOutput), (b, ReadAll), (b, Send(9)), (b, Reset), (a, ReadAll)],
            &[(a, Send(9)), (a, EndOutput), (a, Reset), (b, AwaitFailure), (b, ReadAll)],
            &[(a, Flood), (a, Reset), (b, AwaitFailure)],
            &[(b, Flood), (a, Reset), (b, SendUntilFailure)],
        ];
        for script in scripts {
            let (peers, guard) = relayed(&threads).await;
            let (secure, guards) = tunnelled(&threads, &tls).await;
            let (with, with_tls, without) = tokio::join!(
                play(script, peers),
                play(script, secure),
                play(script, connected().await)
            );
            assert_eq!([&with, &with_tls], [&without; 2], "{script:?}");
            until(|| guards.iter().chain([&guard]).all(|it| it.cause_to_reset().is_some())).await;
        }
    }
}

#[tokio::test]
async fn a_relay_that_is_cut_resets_both_peers() {
    let threads = one_thread();
    let (peers, _) = relayed(&threads).await;
    threads.jobs.review();
    let seen = play(&[(0, ReadAll), (1, ReadAll)], peers).await;
    assert_eq!(seen, [(0, Some(ErrorKind::ConnectionReset)); 2]);
}

#[tokio::test]
async fn a_download_that_its_server_has_ended_arrives_whole_after_the_relay_has_stopped() {
    const SIZE: usize = 300_000;
    let threads = one_thread();
    let [client, near] = connected().await;
    let [far, server] = connected().await;
    let copy = socket2::SockRef::from(&near).try_clone().unwrap();
    copy.set_send_buffer_size(2 * SIZE).unwrap();
    let guard = join(&threads, [near, far].map(Transport::Plain));
    let mut peers = [Some(client), Some(server)];
    take(Send(SIZE), &mut peers[1]).await;
    take(EndOutput, &mut peers[1]).await;
    until(|| copy.send(&[]).is_err()).await;
    drop((copy, threads));
    until(|| guard.cause_to_reset().is_some()).await;
    assert_eq!(take(ReadAll, &mut peers[0]).await, Some((SIZE, None)));
    assert_eq!(take(ReadAll, &mut peers[1]).await, Some((0, Some(ErrorKind::ConnectionReset))));
}

#[tokio::test]
async fn tls_that_ends_without_its_closing_alert_passes_on_as_a_reset_after_its_bytes() {
    let threads = one_thread();
    let [mut cut, near] = secured(&Pki::default().sides()).await;
    let [far, server] = connected().await;
    let _guard = join(&threads, [near, Transport::Plain(far)]);
    cut.write_all(&[7; 20_000]).await.unwrap();
    drop(cut);
    assert_eq!(
        take(ReadAll, &mut Some(server)).await,
        Some((20_000, Some(ErrorKind::ConnectionReset)))
    );
}

#[tokio::test]
async fn keepalive_probes_no_peer_that_may_have_closed_with_bytes_on_their_way() {
    let threads = one_thread();
    let [client, near] = connected().await;
    let [far, server] = connected().await;
    let copies = [&near, &far].map(|socket| socket2::SockRef::from(socket).try_clone().unwrap());
    let probed = || copies.each_ref().map(|socket| socket.keepalive().unwrap());
    let _guard = join(&threads, [near, far].map(Transport::Plain));
    until(|| probed() == [true, true]).await;

    let mut peers = [Some(client), Some(server)];
    take(Flood, &mut peers[1]).await;
    until(|| probed() == [true, false]).await;
    take(Flood, &mut peers[0]).await;
    until(|| probed() == [false, false]).await;
}

#[tokio::test]
async fn urgent_data_holds_up_nothing_behind_it() {
    let threads = one_thread();
    for before in [9, 40_000] {
        for _ in 0..20 {
            let (peers, _guard) = relayed(&threads).await;
            play(&[(0, Send(before)), (0, Urgent), (0, Send(9)), (1, Read(before + 9))], peers)
                .await;
        }
    }
}

#[tokio::test]
async fn messages_of_every_size_arrive_whole_as_a_stream_turns_to_bulk_and_back() {
    let threads = one_thread();
    let (plain, _guard) = relayed(&threads).await;
    let (secure, _guards) = tunnelled(&threads, &Pki::default().sides()).await;
    let mut rng = fastrand::Rng::with_seed(1);
    for [mut client, mut server] in [plain, secure] {
        for _ in 0..100 {
            let scale = 1 << rng.u32(..22);
            let mut sent = vec![0; scale + rng.usize(..2) * rng.usize(..scale)];
            rng.fill(&mut sent);
            let mut received = vec![0; sent.len()];
            tokio::try_join!(client.write_all(&sent), server.read_exact(&mut received)).unwrap();
            assert!(sent == received, "{} bytes", sent.len());
        }
    }
}
