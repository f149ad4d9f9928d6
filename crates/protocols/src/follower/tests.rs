//! The moment of each goodbye. That no byte is hurt is tested through the two drivers, in the relay and the acceptor.

use loona_hpack::Encoder;

use super::*;
use crate::Peer::{Client, Server};
use crate::StreamProtocol::{Grpc, Mqtt, WebSocket};
use crate::Urgency::{Immediate, Lossless, Patient, Prompt};

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const FIRST_GOAWAY: &[u8] = b"\0\0\x08\x07\0\0\0\0\0\x7f\xff\xff\xff\0\0\0\0";
const UPGRADE: &[u8] = b"HTTP/1.1 101 Switching\r\nSec-WebSocket-ACCEPT: x\r\nA: b\r\n\r\n";
const REQUEST: &[u8] = b"\x81\x81\0\0\0\0?";
const REPLY: &[u8] = b"\x81\x01!";
const CLOSE: &[u8] = b"\x88\x02\x03\xf4";

/// Its clock is in milliseconds from its start.
#[derive(Clone)]
struct Connection {
    follower: Follower,
    began: Instant,
    clock: u64,
}

impl Connection {
    fn new(protocol: StreamProtocol, opening: &[u8]) -> Self {
        let began = Instant::now();
        let mut connection =
            Self { follower: Follower::new(protocol, began).unwrap(), began, clock: 0 };
        assert_eq!(connection.pass(Server, opening), opening);
        connection
    }

    /// With one call open.
    fn http2(user_agent: &str) -> Self {
        let mut connection = Self::new(Grpc, &frame(4, 0, 0, b""));
        let headers = [(&b":method"[..], &b"POST"[..]), (b"user-agent", user_agent.as_bytes())];
        let padded = [&[2, 0, 0, 0, 0, 0], &Encoder::new().encode(headers)[..], &[0, 0]].concat();
        for byte in [PREFACE, &frame(1, 0x2d, 1, &padded)].concat() {
            connection.pass(Client, &[byte]);
        }
        connection
    }

    fn now(&self) -> Instant {
        self.began + Duration::from_millis(self.clock)
    }

    fn pass(&mut self, source: Peer, bytes: &[u8]) -> Vec<u8> {
        let mut output = Vec::new();
        self.follower.pass(source, bytes, self.now(), |passed, insertion| {
            output.extend([passed, &insertion.bytes].concat());
            passed.len()
        });
        output
    }

    fn ask(&mut self, urgency: Urgency) {
        self.follower.set_request(Some(urgency), self.now());
    }

    fn due(&self, source: Peer) -> Option<u128> {
        self.follower.insertion_due_at(source).map(|at| (at - self.began).as_millis())
    }

    /// When its client would get a goodbye, if it were asked now.
    fn due_if(&self, urgency: Urgency) -> Option<u128> {
        let mut asked = self.clone();
        asked.ask(urgency);
        asked.due(Server)
    }

    fn hand_over(&mut self) {
        self.follower = Follower::restore(self.follower.save().unwrap(), self.now());
    }
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

#[test]
fn an_http2_client_gets_its_goaway_only_when_it_can_bear_one() {
    // When a lossless and a patient move are due with a call open, and then with none.
    let graceful = [Some(1000), Some(1000), Some(50), Some(50)];
    let unknown = [None, Some(1000), Some(250), Some(50)];
    let fragile = [None, None, None, Some(50)];
    for (user_agent, expected) in [
        ("grpc-python-asyncio/1.51.1 grpc-c/29.0.0 (linux; chttp2)", graceful),
        ("billing/2 grpc-java-netty/1.41.3", graceful),
        ("grpc-go/1.33.3", graceful),
        ("tonic/0.14.2", [None, Some(1000), None, Some(50)]),
        ("not-grpc-go/1", unknown),
        ("python-httpx/0.23.3", fragile),
        ("Java-http-client/17.0.15", fragile),
    ] {
        let mut connection = Connection::http2(user_agent);
        connection.hand_over();
        let with_call = [Lossless, Patient].map(|urgency| connection.due_if(urgency));
        assert_eq!(connection.due_if(Immediate), Some(0));
        connection.pass(Server, &frame(1, 5, 1, b""));
        let without = [Lossless, Patient].map(|urgency| connection.due_if(urgency));
        assert_eq!([with_call, without].concat(), expected, "{user_agent}");
    }
}

#[test]
fn an_http2_connection_ends_once_both_peers_have_ended_or_either_has_reset_each_call() {
    let mut connection = Connection::http2("");
    connection.pass(Client, &[frame(1, 4, 3, b""), frame(1, 4, 5, b"")].concat());
    connection.ask(Patient);
    connection.clock = 1000;
    assert_eq!(connection.pass(Server, b""), FIRST_GOAWAY);
    for (source, frame) in [
        (Server, frame(0, 1, 1, b"")),
        (Client, frame(3, 0, 3, &[0; 4])),
        (Server, frame(1, 5, 5, b"")),
        (Client, frame(0, 1, 5, b"")),
    ] {
        assert_eq!(connection.due(Server), None);
        assert_eq!(connection.pass(source, &frame), frame);
    }
    connection.clock = 2000;
    assert_eq!(connection.pass(Server, b""), frame(7, 0, 0, &[0, 0, 0, 5, 0, 0, 0, 0]));
    assert_eq!(connection.pass(Client, &frame(1, 5, 7, b"")), b"");
    assert_eq!(connection.follower.closes_at(), Some(connection.now() + TIME_TO_HANG_UP));
}

#[test]
fn a_fragile_client_gets_only_the_goaway_after_which_no_call_runs() {
    let mut connection = Connection::http2("python-httpx/0.28.1");
    connection.pass(Server, &frame(1, 5, 1, b""));
    connection.ask(Patient);
    connection.clock = 50;
    assert_eq!(connection.pass(Server, b""), frame(7, 0, 0, &[0, 0, 0, 1, 0, 0, 0, 0]));
    assert_eq!(connection.pass(Client, &frame(1, 5, 3, b"")), b"");
}

#[test]
fn an_http2_connection_is_left_open_if_its_calls_cannot_be_told() {
    let mut pushed_to = Connection::http2("");
    pushed_to.pass(Server, &[frame(5, 4, 1, &[0, 0, 0, 2]), frame(1, 5, 1, b"")].concat());
    let mut crowded = Connection::http2("");
    let frames = |kind| (0..20_000).flat_map(move |it| frame(kind, 4, 2 * it + 1, b""));
    crowded.pass(Client, &Vec::from_iter(frames(1).chain(frames(3))));
    for mut connection in [pushed_to, crowded] {
        assert_eq!(connection.due_if(Lossless), None);
        connection.ask(Patient);
        connection.clock = 50;
        assert_eq!(connection.pass(Server, b""), FIRST_GOAWAY);
        assert_eq!(connection.due(Server), None);
    }
}

#[test]
fn what_is_not_the_protocol_or_is_ending_anyway_passes_untouched() {
    let own_goaway = [frame(4, 0, 0, b""), frame(7, 0, 0, &[0; 8])].concat();
    let h2c = b"HTTP/1.1 101 OK\r\nUpgrade: h2c\r\nX: sec-websocket-accept:\r\n\r\n";
    for (protocol, bytes, phase) in [
        (Grpc, &b"HTTP/1.1 400 Bad Request\r\n\r\n"[..], Phase::Foreign),
        (Grpc, b"\x16\x03\x03\0\x7a\x02\0\0\x76\x03", Phase::Foreign),
        (Grpc, &own_goaway, Phase::Passing),
        (WebSocket, &[b"HTTP/1.1 200 OK\r\n\r\n", UPGRADE].concat(), Phase::Opening),
        (WebSocket, h2c, Phase::Passing),
        (WebSocket, &[UPGRADE, b"\x88\x02\x03\xe8"].concat(), Phase::Passing),
        (WebSocket, &[UPGRADE, b"\x81\x80"].concat(), Phase::Foreign),
        (WebSocket, b"+PONG\r\n", Phase::Foreign),
        (Mqtt, b"+PONG\r\n", Phase::Foreign),
        (Mqtt, b"\x20\x02\0\0\x30\xff\xff\xff\xff", Phase::Foreign),
        (Mqtt, b"\x20\x03\0\0\0\xe0\0", Phase::Passing),
    ] {
        let mut connection = Connection::new(protocol, b"");
        connection.ask(Immediate);
        assert_eq!(connection.pass(Server, bytes), bytes);
        assert_eq!(connection.pass(Server, b"more"), b"more");
        assert_eq!(connection.follower.phase(), phase, "{}", bytes.escape_ascii());
    }
}

#[test]
fn plain_http_is_followed_once_it_upgrades_and_no_download_passes_for_that() {
    let request = b"GET / HTTP/1.1\r\n\nSec-WebSocket-Key: x\r\n\r\n";
    for split in 0..request.len() {
        let mut connection = Connection::new(WebSocket, b"HTTP/1.1 200 OK\r\n\r\n");
        connection.pass(Client, b"GET /a-capture HTTP/1.1\r\nX: sec-websocket-key:\r\n\r\n");
        connection.pass(Server, UPGRADE);
        connection.pass(Client, request);
        connection.pass(Server, b"HTTP/1.1 403 Forbidden\r\n\r\n");
        connection.pass(Server, UPGRADE);
        assert_eq!(connection.follower.phase(), Phase::Opening);

        connection.pass(Client, &request[..split]);
        connection.hand_over();
        connection.pass(Client, &request[split..]);
        connection.pass(Server, &UPGRADE[..split]);
        connection.hand_over();
        connection.pass(Server, &UPGRADE[split..]);
        assert_eq!(connection.follower.phase(), Phase::Open, "{split}");
    }
}

#[test]
fn a_close_frame_waits_for_each_reply_and_then_goes_out_with_the_last() {
    let mut connection = Connection::new(WebSocket, UPGRADE);
    assert_eq!([Lossless, Prompt].map(|it| connection.due_if(it)), [None, Some(1000)]);
    connection.pass(Client, &REQUEST.repeat(2));
    connection.hand_over();
    assert_eq!(connection.follower.readiness(), Readiness::Busy);
    let due = [Patient, Prompt, Immediate].map(|urgency| connection.due_if(urgency));
    assert_eq!(due, [Some(30_000), Some(5000), Some(0)]);
    connection.ask(Patient);
    connection.clock = 20_000;
    assert_eq!(connection.pass(Server, REPLY), REPLY);
    assert_eq!(connection.pass(Server, REPLY), [REPLY, CLOSE].concat());
}

#[test]
fn a_close_frame_does_not_follow_a_reply_that_its_client_may_be_answering() {
    let mut connection = Connection::new(WebSocket, UPGRADE);
    connection.ask(Patient);
    connection.pass(Client, REQUEST);
    connection.clock = 900;
    assert_eq!(connection.pass(Server, REPLY), REPLY);
    connection.clock = 1100;
    assert_eq!(connection.pass(Server, b""), b"");
    assert_eq!(connection.due(Server), Some(1900));
}

#[test]
fn a_close_frame_waits_for_as_many_messages_as_the_last_requests_have_had() {
    let mut connection = Connection::new(WebSocket, UPGRADE);
    for _ in 0..2 {
        connection.pass(Client, REQUEST);
        connection.pass(Server, &REPLY.repeat(2));
    }
    connection.ask(Patient);
    connection.clock = 2000;
    connection.pass(Client, REQUEST);
    assert_eq!(connection.pass(Server, REPLY), REPLY);
    assert_eq!(connection.pass(Server, REPLY), [REPLY, CLOSE].concat());
}

#[test]
fn a_websocket_client_that_needs_no_replies_is_waited_for_only_once() {
    let mut connection = Connection::new(WebSocket, UPGRADE);
    connection.ask(Prompt);
    for clock in (0..9000).step_by(100) {
        connection.clock = clock;
        connection.pass(Client, REQUEST);
    }
    assert_eq!(connection.due(Server), Some(5000));
}

#[test]
fn an_mqtt_move_drops_new_publishes_only_once_acknowledgements_are_seen_to_come() {
    let publish = |id| [0x34, 5, 0, 1, b't', 0, id];
    let complete = |connection: &mut Connection, id| {
        for (source, first) in [(Server, 0x50), (Client, 0x62), (Server, 0x70)] {
            assert_eq!(connection.pass(source, &[first, 2, 0, id]), [first, 2, 0, id]);
        }
    };
    let mut connection = Connection::new(Mqtt, b"\x20\x02\0\0");
    connection.pass(Client, &publish(1));
    connection.hand_over();
    connection.ask(Patient);
    connection.clock = 60_000;
    assert_eq!(connection.pass(Client, &publish(2)), publish(2));
    assert_eq!(connection.due(Client), None);

    complete(&mut connection, 1);
    let at_most_once = b"\x30\x03\0\x01t";
    assert_eq!(connection.pass(Client, &[&publish(3)[..], at_most_once].concat()), at_most_once);
    assert!(connection.follower.save().is_none());
    assert_eq!(connection.due(Client), None);
    connection.ask(Prompt);
    assert_eq!(connection.due(Client), Some(70_000));

    complete(&mut connection, 2);
    assert_eq!(connection.due(Server), None, "the broker must hear first");
    assert_eq!(connection.pass(Client, b""), b"\xe0\0");
    assert_eq!(connection.due(Server), Some(60_000));
}

#[test]
fn an_mqtt_publish_is_owed_one_acknowledgement_however_often_it_is_sent() {
    let mut connection = Connection::new(Mqtt, b"\x20\x02\0\0");
    for (first, id) in [(0x32, 2), (0x3a, 1), (0x3a, 2)] {
        connection.pass(Client, &[first, 5, 0, 1, b't', 0, id]);
    }
    for (id, readiness) in [(2, Readiness::Busy), (2, Readiness::Busy), (1, Readiness::Lossy)] {
        connection.pass(Server, &[0x40, 2, 0, id]);
        assert_eq!(connection.follower.readiness(), readiness);
    }
}

#[test]
fn mqtt_within_a_websocket_is_acknowledged_and_disconnected_before_the_close_frame() {
    let upgrade =
        b"HTTP/1.1 101\r\nSec-WebSocket-Protocol: mqtt\r\nSec-WebSocket-Accept: x\r\n\r\n";
    let mut connection =
        Connection::new(WebSocket, &[upgrade, &b"\x82\x04\x20\x02\0\0"[..]].concat());
    // A publish at QoS 1 in two masked messages, with a ping between them.
    let publish =
        b"\x82\x83\x01\x02\x03\x04\x33\x07\x03\x89\x81\0\0\0\0!\x82\x84\0\0\0\0\x01t\0\x01";
    for byte in publish {
        connection.pass(Client, &[*byte]);
        connection.hand_over();
    }
    connection.ask(Patient);
    assert_eq!([Client, Server].map(|source| connection.due(source)), [None, None]);
    connection.clock = 2000;
    assert_eq!(connection.pass(Server, b"\x82\x04\x40\x02\0\x01"), b"\x82\x04\x40\x02\0\x01");
    let goodbye = b"\x82\x82\0\0\0\0\xe0\0\x88\x82\0\0\0\0\x03\xf4";
    assert_eq!(connection.pass(Client, b""), goodbye);
    assert_eq!(connection.pass(Server, b""), CLOSE);
    assert_eq!(connection.pass(Client, REQUEST), b"");
}
