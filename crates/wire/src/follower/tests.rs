use proptest::collection::vec;
use proptest::prelude::{ProptestConfig, Strategy, any, prop_assert_eq, prop_oneof, proptest};
use proptest::test_runner::RngSeed;

use super::*;

/// What a server sends, in parts after each of which the request to leave may come, but nowhere else.
#[derive(Clone, Debug)]
struct Script {
    protocol: StreamProtocol,
    parts: Vec<Vec<u8>>,
    request: &'static [u8],
    /// Whether the parts after the request still reach the client.
    goes_on: bool,
}

const GOAWAY: &[u8] = b"\0\0\x08\x07\0\0\0\0\0\x7f\xff\xff\xff\0\0\0\0";
const UPGRADE: &[u8] =
    b"HTTP/1.1 101 Switching Protocols\r\nSec-WebSocket-ACCEPT: x\r\nA: b\r\n\r\n";

/// Payloads of the sizes at which a length is written differently, whose bytes look like headers.
fn payload() -> impl Strategy<Value = Vec<u8>> {
    (prop_oneof![0..12_usize, 124..130_usize], any::<u8>())
        .prop_map(|(size, byte)| vec![byte; size])
}

fn http2_frame(kind: u8, flags: u8, stream: u8, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags, 0, 0, 0, stream], payload].concat()
}

fn http2() -> impl Strategy<Value = Script> {
    let data = payload().prop_map(|payload| http2_frame(0, 0, 1, &payload));
    let block =
        (prop_oneof![1..2_u8, 5..6_u8], vec(payload(), 1..4)).prop_map(|(opener, pieces)| {
            let frame = |(index, piece): (usize, &Vec<u8>)| {
                let flags = if index + 1 == pieces.len() { 4 } else { 1 };
                http2_frame(if index == 0 { opener } else { 9 }, flags, 1, piece)
            };
            pieces.iter().enumerate().flat_map(frame).collect()
        });
    (0..3_usize, vec(prop_oneof![data, block], 0..4)).prop_map(|(settings, rest)| Script {
        protocol: StreamProtocol::Grpc,
        parts: [vec![http2_frame(4, 0, 0, &vec![0; 6 * settings])], rest].concat(),
        request: GOAWAY,
        goes_on: true,
    })
}

fn websocket_frame(first: u8, payload: &[u8], is_long: bool) -> Vec<u8> {
    let length = match payload.len() {
        size if is_long => [&[127][..], &(size as u64).to_be_bytes()].concat(),
        size @ ..126 => vec![size as u8],
        size => [&[126][..], &(size as u16).to_be_bytes()].concat(),
    };
    [&[first], &length[..], payload].concat()
}

fn websocket() -> impl Strategy<Value = Script> {
    let message = vec((payload(), any::<[bool; 2]>()), 1..4).prop_map(|fragments| {
        let frame = |(index, (piece, [is_long, has_ping])): (usize, &(Vec<u8>, [bool; 2]))| {
            let first = if index == 0 { 0x42 } else { 0 }
                | if index + 1 == fragments.len() { 0x80 } else { 0 };
            let ping = if *has_ping && index > 0 { &[0x89, 0][..] } else { &[] };
            [ping, &websocket_frame(first, piece, *is_long)].concat()
        };
        fragments.iter().enumerate().flat_map(frame).collect()
    });
    vec(message, 0..4).prop_map(|rest| Script {
        protocol: StreamProtocol::WebSocket,
        parts: [vec![UPGRADE.to_vec()], rest].concat(),
        request: b"\x88\x02\x03\xf4",
        goes_on: false,
    })
}

fn mqtt() -> impl Strategy<Value = Script> {
    let publish = payload().prop_map(|payload| match payload.len() as u8 {
        size @ ..128 => [&[0x32, size], &payload[..]].concat(),
        size => [&[0x32, size, 1], &payload[..]].concat(),
    });
    (0..3_usize, vec(publish, 0..4)).prop_map(|(kind, rest)| {
        let opening =
            [&b"\x20\x02\0\0"[..], b"\x20\x03\0\0\0", b"\xf0\x02\x18\0\x20\x03\0\0\0"][kind];
        Script {
            protocol: StreamProtocol::Mqtt,
            parts: [vec![opening.to_vec()], rest].concat(),
            request: if kind == 0 { b"" } else { b"\xe0\x0b\x9c\x09\x1f\0\x06moving" },
            goes_on: false,
        }
    })
}

/// What the client gets of `pieces`, if it is asked to leave after the first of them.
fn relayed<'a>(protocol: StreamProtocol, pieces: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let (mut follower, mut output, now) = (Follower::new(protocol), Vec::new(), Instant::now());
    for mut piece in pieces {
        loop {
            output.extend(follower.depart(now).map(|it| it.bytes).unwrap_or_default());
            if piece.is_empty() || follower.phase() == Phase::Closed {
                break;
            }
            output.extend(piece.split_off(..follower.follow(piece, now)).unwrap());
        }
        // As a server does, which asks only those that it knows to be open.
        if follower.phase() == Phase::Open {
            follower.ask(now - PATIENCE);
        }
        output.extend(follower.depart(now).map(|it| it.bytes).unwrap_or_default());
    }
    output
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    /// It is asked after each byte in turn, and the rest comes whole, byte by byte, or in threes.
    #[test]
    fn the_request_comes_at_a_boundary_of_the_first_piece_that_has_one(script in prop_oneof![http2(), websocket(), mqtt()]) {
        let all = script.parts.concat();
        for asked_after in script.parts[0].len()..=all.len() {
            let ends = Vec::from_iter((1..=script.parts.len()).map(|parts| script.parts[..parts].concat().len()));
            let next = *ends.iter().find(|end| **end >= asked_after).unwrap();
            for size in [1, 3, all.len()] {
                let piece_end = asked_after + (next - asked_after).next_multiple_of(size);
                let boundary = *ends.iter().rfind(|end| **end <= piece_end).unwrap();
                let rest = if script.goes_on { &all[boundary..] } else { &[] };
                let pieces = [&all[..asked_after]].into_iter().chain(all[asked_after..].chunks(size));
                prop_assert_eq!(relayed(script.protocol, pieces), [&all[..boundary], script.request, rest].concat());
            }
        }
        for size in 1..=script.parts[0].len() {
            let mut follower = Follower::new(script.protocol);
            all.chunks(size).for_each(|piece| follower.follow_sent(piece));
            follower.ask(Instant::now() - PATIENCE);
            prop_assert_eq!(follower.depart(Instant::now()).map(|it| it.bytes), Some(script.request.into()));
        }
    }
}

#[test]
fn what_is_not_the_protocol_or_is_ending_anyway_passes_untouched() {
    use StreamProtocol::{Grpc, Mqtt, WebSocket};
    let own_goaway = [http2_frame(4, 0, 0, b""), http2_frame(7, 0, 0, &[0; 8])].concat();
    for (protocol, bytes, phase) in [
        (Grpc, &b"HTTP/1.1 400 Bad Request\r\n\r\n"[..], Phase::Foreign),
        (Grpc, b"\x16\x03\x03\0\x7a\x02\0\0\x76\x03", Phase::Foreign),
        (Grpc, &own_goaway, Phase::Passing),
        (WebSocket, b"HTTP/1.1 200 OK\r\n\r\n\x81\0", Phase::Passing),
        (
            WebSocket,
            b"HTTP/1.1 101 OK\r\nUpgrade: h2c\r\nX: sec-websocket-accept:\r\n\r\n",
            Phase::Passing,
        ),
        (WebSocket, &[UPGRADE, b"\x88\x02\x03\xe8"].concat(), Phase::Passing),
        (WebSocket, &[UPGRADE, b"\x81\x80"].concat(), Phase::Foreign),
        (WebSocket, b"+PONG\r\n", Phase::Foreign),
        (Mqtt, b"+PONG\r\n", Phase::Foreign),
        (Mqtt, b"\x20\x02\0\0\x30\xff\xff\xff\xff", Phase::Foreign),
        (Mqtt, b"\x20\x03\0\0\0\xe0\0", Phase::Passing),
    ] {
        assert_eq!(relayed(protocol, [bytes, b"more"]), [bytes, b"more"].concat());
        let mut follower = Follower::new(protocol);
        follower.follow_sent(bytes);
        assert_eq!(follower.phase(), phase, "{}", bytes.escape_ascii());
    }
}

#[test]
fn the_request_waits_for_a_quiet_moment_but_not_for_ever() {
    let began = Instant::now();
    let due_after = |protocol, opening: &[u8], active_until| {
        let mut follower = Follower::new(protocol);
        follower.follow_sent(opening);
        follower.ask(began);
        follower.note_activity(began + active_until);
        follower.due_at().unwrap() - began
    };
    assert_eq!(due_after(StreamProtocol::WebSocket, UPGRADE, QUIET), QUIET * 2);
    assert_eq!(due_after(StreamProtocol::WebSocket, UPGRADE, PATIENCE), PATIENCE);
}

/// An HTTP/2 connection whose client has sent `frames`, in pieces of `size`, and has been asked to leave at `now`.
fn asked_after(frames: &[Vec<u8>], size: usize, now: Instant) -> Follower {
    let mut follower = Follower::new(StreamProtocol::Grpc);
    let all = [&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &frames.concat()].concat();
    assert!(all.chunks(size).all(|piece| follower.follow_client(piece)));
    follower.follow_sent(&http2_frame(4, 0, 0, b""));
    follower.ask(now);
    follower
}

#[test]
fn an_http2_connection_ends_once_its_calls_have_been_answered_or_cancelled() {
    let (call, now) = (|stream| http2_frame(1, 4, stream, &[1; 20]), Instant::now());
    for size in 1..100 {
        let mut follower = asked_after(&[call(1), call(3), call(3)], size, now);
        assert_eq!(follower.due_at(), Some(now + PATIENCE));
        assert_eq!(follower.depart(now + PATIENCE).unwrap().bytes, GOAWAY);
        follower.follow_sent(&http2_frame(1, 5, 3, b""));
        assert_eq!(follower.due_at(), None, "the first call has had no answer");
        assert!(follower.follow_client(&http2_frame(3, 0, 1, &[0; 4])));
        assert_eq!(follower.due_at(), Some(now + PATIENCE + GRACE));

        let bytes = http2_frame(7, 0, 0, &[0, 0, 0, 3, 0, 0, 0, 0]).into();
        assert_eq!(
            follower.depart(now + PATIENCE + GRACE),
            Some(Departure { bytes, ends_output: true })
        );
        assert!(!follower.follow_client(&call(5)));
    }
}

#[test]
fn an_http2_connection_is_left_open_if_its_calls_cannot_be_told() {
    let now = Instant::now();
    let mut pushed_to = asked_after(&[], 99, now);
    pushed_to.follow_sent(&http2_frame(5, 4, 1, &[0, 0, 0, 2]));
    let frames = |kind| {
        (0..2000_u32).map(move |it| [&[0, 0, 0, kind, 4][..], &(2 * it + 1).to_be_bytes()].concat())
    };
    let crowded = asked_after(&Vec::from_iter(frames(1).chain(frames(3))), 99, now);
    for mut follower in [pushed_to, crowded] {
        assert_eq!(follower.depart(now).unwrap().bytes, GOAWAY);
        assert_eq!(follower.due_at(), None);
    }
}
