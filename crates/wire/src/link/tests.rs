use tokio::io::{DuplexStream, duplex};
use tokio::time::{sleep, timeout};

use super::*;

const SECOND: Duration = Duration::from_secs(1);

fn open(stream: DuplexStream, role: Role) -> Link<DuplexStream> {
    let mut link = Link::new(stream, 0);
    link.open(role, SECOND, 8 << 20, Instant::now());
    link
}

fn pair() -> (Link<DuplexStream>, Link<DuplexStream>) {
    let (client, server) = duplex(4096);
    (open(client, Role::Client), open(server, Role::Server))
}

#[tokio::test(start_paused = true)]
async fn a_quiet_link_stays_up_and_keeps_no_buffer() {
    let (mut client, mut server) = pair();
    let large = Frame::Push(vec![1; 1 << 20].into());
    let (sent, received) = tokio::join!(server.send(large.clone()), client.recv());
    sent.unwrap();
    assert_eq!(received.unwrap(), large);

    let either = async { tokio::try_join!(client.recv(), server.recv()) };
    assert!(timeout(100 * SECOND, either).await.is_err());
    assert_eq!((client.inbound.capacity(), server.inbound.capacity()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_server_too_busy_to_read_is_not_taken_for_dead() {
    let (mut client, mut server) = pair();
    client.queue(Frame::Request {
        id: 1,
        timeout: None,
        metadata: Default::default(),
        payload: vec![0; 1 << 20].into(),
    });
    let busy = poll_fn(|cx| server.drive(cx, false).err().map_or(Poll::Pending, Poll::Ready));
    tokio::select! {
        error = busy => panic!("the server gave up: {error}"),
        result = client.recv() => panic!("the client gave up: {result:?}"),
        () = sleep(100 * SECOND) => {}
    }
}

#[tokio::test(start_paused = true)]
async fn a_trickle_takes_no_memory_and_does_not_pass_for_a_heartbeat() {
    let (mut peer, server) = duplex(4096);
    let mut server = open(server, Role::Server);
    peer.write_u32(8 << 20).await.unwrap();
    let trickle = async {
        for _ in 0..100 {
            peer.write_u8(0).await.unwrap();
            sleep(SECOND / 2).await;
        }
    };
    tokio::select! {
        () = trickle => panic!("the link outlived the trickle"),
        result = server.recv() => assert!(matches!(result, Err(LinkError::Silent(_)))),
    }
    assert!(server.inbound.capacity() < 4 * READ_CHUNK);
}

#[tokio::test(start_paused = true)]
async fn positions_tell_which_frames_never_left() {
    let (mut client, _server) = pair();
    let fits = client.queue(Frame::Push(vec![0; 4000].into()));
    let cut = client.queue(Frame::Push(vec![0; 4000].into()));
    assert!(client.recv().await.is_err());
    assert!(fits <= client.bytes_written() && client.bytes_written() < cut);
}

#[tokio::test]
async fn a_flood_of_input_does_not_starve_the_output() {
    let (near, mut far) = duplex(64 << 20);
    far.write_all(&b"\0\0\0\x01\x0a".repeat(1 << 20)).await.unwrap();
    let mut link = open(near, Role::Client);
    let end = link.queue(Frame::Leave);
    tokio::task::yield_now().await;
    poll_fn(|cx| {
        assert!(link.poll_recv(cx).is_pending());
        Poll::Ready(link.drive(cx, true))
    })
    .await
    .unwrap();
    assert_eq!(link.bytes_written(), end);
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_holds_bytes_back_is_flushed_however_slow_its_reader() {
    let (near, far) = duplex(64);
    let mut near = Link::new(tokio::io::BufWriter::new(near), 0);
    let mut far = Link::new(far, 1000);
    let push = Frame::Push(vec![1; 1000].into());
    let (sent, received) = tokio::join!(near.send(push.clone()), timeout(SECOND, far.recv()));
    sent.unwrap();
    assert_eq!(received.unwrap().unwrap(), push);
}
