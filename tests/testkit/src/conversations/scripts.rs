//! Conversations in each protocol, whose payloads look like that protocol's frames.

use fastrand::Rng;
use zklb_protocols::Peer::{self, Client, Server};
use zklb_protocols::StreamProtocol;

pub(super) const GOAWAY_HEADER: &[u8] = b"\0\0\x08\x07\0\0\0\0\0";

pub(super) struct Script {
    pub(super) protocol: StreamProtocol,
    pub(super) messages: Vec<Message>,
    /// The last goodbye that the client gets, or how it begins. It is empty where the end of the connection says it.
    pub(super) goodbye: &'static [u8],
}

/// Frames between which nothing may be inserted. No two that one peer sends are alike.
pub(super) struct Message {
    pub(super) from: Peer,
    pub(super) bytes: Vec<u8>,
    /// The message without which this one is not sent, and whose arrival makes it owed.
    pub(super) answers: Option<usize>,
    /// The id of the HTTP/2 call that it opens, or 0.
    pub(super) opens: u8,
    /// Set for an MQTT publish, which a busy connection may drop and leave unacknowledged.
    pub(super) may_be_dropped: bool,
}

impl Script {
    pub(super) fn new(protocol: StreamProtocol, seed: u64) -> Self {
        let mut script = Self { protocol, messages: Vec::new(), goodbye: b"" };
        let rng = &mut Rng::with_seed(seed);
        match protocol {
            StreamProtocol::WebSocket => script.add_websocket(rng),
            StreamProtocol::Mqtt => script.add_mqtt(rng, seed.is_multiple_of(2)),
            _ => script.add_http2(rng),
        }
        script
    }

    fn add(&mut self, from: Peer, answers: Option<usize>, bytes: Vec<u8>) -> Option<usize> {
        self.messages.push(Message { from, bytes, answers, opens: 0, may_be_dropped: false });
        Some(self.messages.len() - 1)
    }

    /// Some of `lookalikes`, after a byte that sets the message apart from all others.
    fn payload(&self, rng: &mut Rng, lookalikes: &[&[u8]]) -> Vec<u8> {
        [&[self.messages.len() as u8], *rng.choice(lookalikes).unwrap()].concat()
    }

    fn add_http2(&mut self, rng: &mut Rng) {
        const END_STREAM: u8 = 1;
        const END_HEADERS: u8 = 4;
        let frame = |kind: u8, flags: u8, stream: u8, payload: &[u8]| {
            [&[0, 0, payload.len() as u8, kind, flags, 0, 0, 0, stream], payload].concat()
        };
        let ends_a_call = frame(0, END_STREAM, 1, b"");
        let lookalikes = [GOAWAY_HEADER, &ends_a_call, b"\0\0\0\0\x01\0\0\0\0\0\0\0\x01", b""];
        self.goodbye = GOAWAY_HEADER;
        let preface = self.add(Client, None, b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".into());
        self.add(Server, preface, frame(4, 0, 0, b""));
        let mut downloads = Vec::new();
        for stream in [1, 3] {
            let call = self.add(Client, None, frame(1, END_STREAM | END_HEADERS, stream, b"\x82"));
            self.messages.last_mut().unwrap().opens = stream;
            if rng.bool() {
                let block = [frame(1, 0, stream, b"\x88"), frame(9, END_HEADERS, stream, b"")];
                self.add(Server, call, block.concat());
            }
            self.add(Server, call, frame(0, 0, stream, &self.payload(rng, &lookalikes)));
            downloads.push((call, stream));
            if stream == 3 || rng.bool() {
                for (call, stream) in downloads.drain(..) {
                    let payload = self.payload(rng, &lookalikes);
                    self.add(Server, call, frame(0, END_STREAM, stream, &payload));
                }
            }
        }
    }

    fn add_websocket(&mut self, rng: &mut Rng) {
        let lookalikes: [&[u8]; _] =
            [b"\x88\x02\x03\xf4", b"\x81\0\x81\0", b"\x88\x80\0\0\0\0", b""];
        let frame = |rng: &mut Rng, from: Peer, first: u8, payload: &[u8]| {
            let size = payload.len() as u8;
            let lengths: [&[u8]; _] = [&[size], &[126, 0, size], &[127, 0, 0, 0, 0, 0, 0, 0, size]];
            let mut bytes = [&[first], rng.choice(lengths).unwrap()].concat();
            if from == Client {
                bytes[1] |= 0x80;
                bytes.extend([0; 4]);
            }
            [&bytes, payload].concat()
        };
        let message = |script: &Self, rng: &mut Rng, from: Peer| {
            let payload = script.payload(rng, &lookalikes);
            if rng.bool() {
                return frame(rng, from, 0x82, &payload);
            }
            let ping = frame(rng, from, 0x89, b"");
            [frame(rng, from, 0x02, &payload), ping, frame(rng, from, 0x80, b"")].concat()
        };
        self.goodbye = b"\x88\x02\x03\xf4";
        let upgrade = self.add(Client, None, b"GET\r\n\r\n".into());
        self.add(Server, upgrade, b"HTTP/1.1 101\r\nSec-WebSocket-ACCEPT:\r\n\r\n".into());
        for pipelined in [1, rng.usize(1..3)] {
            let mut requests = Vec::new();
            for _ in 0..pipelined {
                requests.push(self.add(Client, None, message(self, rng, Client)));
            }
            for request in requests {
                self.add(Server, request, message(self, rng, Server));
            }
        }
        self.add(Server, None, message(self, rng, Server));
    }

    fn add_mqtt(&mut self, rng: &mut Rng, is_version_5: bool) {
        let lookalikes: [&[u8]; _] = [b"\xe0\0", b"\x40\x02\0\x01", b"\x32\x7f", b"\x70\x02\0\x01"];
        let connack: &[u8] = if is_version_5 { b"\x20\x03\0\0\0" } else { b"\x20\x02\0\0" };
        self.goodbye = if is_version_5 { b"\xe0\x0b\x9c\x09\x1f\0\x06moving" } else { b"" };
        let connect = self.add(Client, None, b"\x10\x06\0\x04MQTT".into());
        self.add(Server, connect, connack.into());
        // Each holds the acknowledgements that one publish still needs, so that several are in flight at once.
        let mut exchanges = Vec::<(Option<usize>, Vec<(Peer, Vec<u8>)>)>::new();
        for id in 1..=6 {
            let [from, to] = if rng.bool() { [Client, Server] } else { [Server, Client] };
            let quality = rng.u8(..3);
            let body = [&[0, 1, b't', 0, id], &self.payload(rng, &lookalikes)[..]].concat();
            let publish = [&[0x30 | quality << 1, body.len() as u8], &body[..]].concat();
            let publish = self.add(from, None, publish);
            self.messages.last_mut().unwrap().may_be_dropped = true;
            let plain = |first| vec![first, 2, 0, id];
            exchanges.push((
                publish,
                match quality {
                    0 => vec![],
                    1 => vec![(to, plain(0x40))],
                    _ if is_version_5 && rng.bool() => vec![(to, vec![0x50, 3, 0, id, 0x97])],
                    _ => vec![(to, plain(0x50)), (from, plain(0x62)), (to, plain(0x70))],
                },
            ));
            for (mut previous, steps) in exchanges.extract_if(.., |_| id == 6 || rng.bool()) {
                for (peer, bytes) in steps {
                    previous = self.add(peer, previous, bytes);
                }
            }
        }
    }
}
