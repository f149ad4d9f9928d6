//! What was sent in one trial, and the verdict on what has arrived.

use zklb_protocols::Peer::{self, Client, Server};
use zklb_protocols::StreamProtocol;

use super::Driver;
use super::scripts::{GOAWAY_HEADER, Script};

const FIRST_GOAWAY: &[u8] = b"\0\0\x08\x07\0\0\0\0\0\x7f\xff\xff\xff\0\0\0\0";
/// What a broker gets in its client's name, so that it discards the will.
const DISCONNECT: &[u8] = b"\xe0\0";

pub(super) struct Transcript<'a> {
    script: &'a Script,
    /// The indices of the messages that have been sent.
    sent: Vec<usize>,
    /// The indices of the messages that were complete only after a last goodbye.
    late: Vec<usize>,
}

/// The bytes that one peer has received, taken apart.
#[derive(Default)]
struct Input<'a> {
    messages: Vec<usize>,
    goodbyes: Vec<&'a [u8]>,
    /// Whether a message is missing ahead of one that came, or one came after the last goodbye.
    is_disordered: bool,
    /// The bytes that are neither a message nor a goodbye.
    rest: &'a [u8],
}

impl<'a> Transcript<'a> {
    pub(super) fn new(script: &'a Script) -> Self {
        Self { script, sent: Vec::new(), late: Vec::new() }
    }

    pub(super) fn note_sent(&mut self, message: usize, driver: &impl Driver) {
        let inputs = [Client, Server].map(|peer| self.input(peer, driver));
        if inputs.iter().flat_map(|it| &it.goodbyes).any(|it| *it != FIRST_GOAWAY) {
            self.late.push(message);
        }
        self.sent.push(message);
    }

    pub(super) fn has_arrived(&self, message: usize, driver: &impl Driver) -> bool {
        let receiver = if self.script.messages[message].from == Client { Server } else { Client };
        self.input(receiver, driver).messages.contains(&message)
    }

    pub(super) fn check(&self, driver: &impl Driver) -> Result<(), String> {
        let [client, server] = [Client, Server].map(|peer| self.input(peer, driver));
        for (peer, input) in [(Client, &client), (Server, &server)] {
            if input.is_disordered || !input.rest.is_empty() {
                return Err(format!("the {peer:?} got {}", driver.received(peer).0.escape_ascii()));
            }
        }
        let messages = &self.script.messages;
        let arrived = [&client.messages[..], &server.messages].concat();
        for index in self.sent.iter().filter(|index| !arrived.contains(index)) {
            let is_owed = messages[*index].answers.is_some_and(|it| !self.late.contains(&it));
            let is_websocket = self.script.protocol == StreamProtocol::WebSocket;
            if is_owed || is_websocket && messages[*index].from == Client {
                return Err(format!("{} was lost", messages[*index].bytes.escape_ascii()));
            }
        }
        let last_call = arrived.iter().map(|index| messages[*index].opens).max().unwrap_or(0);
        let last_goaway = [GOAWAY_HEADER, &[0, 0, 0, last_call, 0, 0, 0, 0]].concat();
        let (to_client, to_server, ends) = match self.script.protocol {
            StreamProtocol::WebSocket => (vec![self.script.goodbye], vec![], false),
            StreamProtocol::Mqtt => (vec![self.script.goodbye], vec![DISCONNECT], true),
            _ => (vec![FIRST_GOAWAY, &last_goaway], vec![], true),
        };
        let expected = (to_client.concat(), to_server, ends);
        let found = (client.goodbyes.concat(), server.goodbyes, driver.received(Client).1);
        if found == expected { Ok(()) } else { Err(format!("the goodbyes were {found:?}")) }
    }

    fn input<'b>(&self, receiver: Peer, driver: &'b impl Driver) -> Input<'b> {
        let (start, length) = match (receiver, self.script.goodbye) {
            (Server, _) => (DISCONNECT, DISCONNECT.len()),
            (Client, GOAWAY_HEADER) => (GOAWAY_HEADER, FIRST_GOAWAY.len()),
            (Client, goodbye) => (goodbye, goodbye.len()),
        };
        let take_goodbyes = |input: &mut Input<'b>| {
            while length > 0 && input.rest.starts_with(start) && input.rest.len() >= length {
                input.goodbyes.extend(input.rest.split_off(..length));
            }
        };
        let mut input = Input { rest: driver.received(receiver).0, ..Input::default() };
        let mut has_gap = false;
        for &index in &self.sent {
            let message = &self.script.messages[index];
            if message.from == receiver {
                continue;
            }
            take_goodbyes(&mut input);
            let Some(rest) = input.rest.strip_prefix(&message.bytes[..]) else {
                has_gap |= !message.may_be_dropped;
                continue;
            };
            input.is_disordered |= has_gap || input.goodbyes.iter().any(|it| *it != FIRST_GOAWAY);
            input.messages.push(index);
            input.rest = rest;
        }
        take_goodbyes(&mut input);
        input
    }
}
