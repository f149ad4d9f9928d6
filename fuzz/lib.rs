//! What must hold for any input to each of our parsers, besides that it does not panic.

pub mod database;

use std::fmt::{Debug, Display};
use std::io;
use std::str::FromStr;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use futures_util::{FutureExt, stream};
use tokio_util::io::StreamReader;
use zklb_lock::inspect::queue_order;
use zklb_protocols::{Follower, Insertion, Peer, StreamProtocol, Urgency};
use zklb_registry::{Address, ConnectString, Document, Grants, Key, NodePath, Record};
use zklb_wire::{Frame, Link};

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

/// A link reads the same frames as `Frame::decode` however the bytes are cut up, and each frame survives a round trip.
pub fn frames(data: &[u8]) {
    const LIMIT: usize = 20_000;
    let Some((&piece, data)) = data.split_first() else { return };
    let pieces = data.chunks(usize::from(piece).pow(2) + 1).map(io::Result::Ok);
    let socket = tokio::io::join(StreamReader::new(stream::iter(pieces)), tokio::io::sink());
    let mut link = Link::new(socket, LIMIT);
    let mut receive = || loop {
        if let Some(outcome) = link.recv().now_or_never() {
            break outcome;
        }
    };
    let mut whole = BytesMut::from(data);
    while let Ok(Some(frame)) = Frame::decode(&mut whole, LIMIT) {
        assert_eq!(receive().unwrap(), frame);
        let mut again = BytesMut::new();
        frame.clone().encode(&mut again);
        assert_eq!(Frame::decode(&mut again, usize::MAX).unwrap(), Some(frame));
    }
    assert_safe_to_log(receive().unwrap_err());
}

/// A record that decodes has an address that can be dialled, and survives a round trip.
pub fn records(data: &[u8]) {
    match Record::decode(data, 4096) {
        Ok(record) => {
            assert!(record.address.port() > 0 && !record.address.host().is_wildcard());
            assert!((1..=100).contains(&record.ramp) && record.weight.get() <= 65_535);
            assert_eq!(record.address.to_string().parse(), Ok(record.address.clone()));
            assert_eq!(
                Record::decode(&record.encode("work", "id", 0), usize::MAX).unwrap(),
                record
            );
        }
        Err(error) => assert_safe_to_log(error),
    }
}

/// Settings mean the same after they have been written back, and after an edit to another of them.
pub fn settings(data: &[u8]) {
    let document = match Document::decode(data) {
        Ok(document) => document,
        Err(error) => return assert_safe_to_log(error),
    };
    document.faults().iter().for_each(assert_safe_to_log);
    let mut draft = document.draft().clone();
    let elsewhere: Address = "elsewhere.invalid:1".parse().unwrap();
    draft.set(Some(&elsewhere), "weight".parse::<Key>().unwrap(), "2").unwrap();
    let again = Document::decode(draft.to_json().to_string().as_bytes()).unwrap();
    assert_eq!(again.for_service(), document.for_service());
    for server in document.draft().entries().filter_map(|(server, ..)| server) {
        assert!(*server == elsewhere || again.for_server(server) == document.for_server(server));
    }
}

/// Connect strings, and what else is typed beside them, print as text that means the same.
pub fn connect_strings(data: &[u8]) {
    let text = &String::from_utf8_lossy(data);
    survives_printing::<ConnectString>(text);
    survives_printing::<Address>(text);
    survives_printing::<NodePath>(text);
    text.parse::<Grants>().err().into_iter().for_each(assert_safe_to_log);
}

/// Whatever else is in a lock's folder, with one name to a line, contenders keep ZooKeeper's order.
pub fn lock_names(data: &[u8]) {
    let mut children = Vec::from_iter(String::from_utf8_lossy(data).lines().map(String::from));
    let id = children.first().cloned().unwrap_or_default();
    let known = [("lock-", 0), ("__READ__", 9), ("__lock__", 10), ("latch-", i32::MAX - 1)]
        .map(|(marker, sequence)| format!("{id}{marker}{sequence:010}"));
    children.retain(|name| !known.contains(name));
    children.extend(known.iter().rev().cloned());

    let mut order = queue_order(&children);
    assert!(order.iter().all(|name| name.ends_with(|last: char| last.is_ascii_digit())));
    order.retain(|name| known.iter().any(|known| known == name));
    assert_eq!(order, known);
}

fn survives_printing<T: FromStr<Err: Display + Debug> + Display + Debug + PartialEq>(text: &str) {
    match text.parse::<T>() {
        Ok(value) => assert_eq!(value.to_string().parse::<T>().unwrap(), value),
        Err(error) => assert_safe_to_log(error),
    }
}

/// A follower that is not asked changes nothing, and ends in one phase however the bytes are cut up. One that is asked
/// consumes every byte, and sends nothing once it has ended an output. The input is sent by the server, and then by
/// the client after its protocol's opening.
pub fn follower(protocol: StreamProtocol, data: &[u8]) {
    let Some(([piece, asked_at], data)) = data.split_first_chunk() else { return };
    let long_ago = Instant::now();
    let now = long_ago + Duration::from_secs(60);
    let preface = matches!(protocol, StreamProtocol::Http2).then_some(HTTP2_PREFACE);
    let play = |size: usize, asked_at: Option<usize>| {
        let mut follower = Follower::new(protocol, long_ago).expect("it is no database");
        let mut outputs = [Insertion::default(), Insertion::default()];
        let of_server = data.chunks(size).map(|piece| (Peer::Server, piece));
        let of_client = preface.into_iter().chain(data.chunks(size)).map(|it| (Peer::Client, it));
        for (index, (source, piece)) in of_server.chain(of_client).enumerate() {
            if Some(index) == asked_at {
                follower.set_request(Some(Urgency::Prompt), long_ago);
            }
            let output = &mut outputs[source as usize];
            let consumed = follower.pass(source, piece, now, |passed, insertion| {
                assert!(!output.ends_output);
                output.bytes.extend(passed);
                output.append(insertion);
                passed.len()
            });
            assert_eq!(consumed, piece.len());
        }
        (outputs.map(|output| output.bytes), follower.phase())
    };
    let size = usize::from(*piece) + 1;
    let unchanged = [[preface.unwrap_or_default(), data].concat(), data.into()];
    assert_eq!(play(size, None), (unchanged, play(usize::MAX, None).1));
    play(size, Some(usize::from(*asked_at)));
}

/// Asserts that an error's message is short, on one line, and free of control characters.
fn assert_safe_to_log(error: impl Display) {
    let message = error.to_string();
    assert!(message.len() < 2500 && !message.contains(char::is_control), "{message:?}");
}

#[test]
fn every_seed_passes() {
    type Target = fn(&[u8]);
    let targets: [(_, Target); 10] = [
        ("connect_strings", connect_strings),
        ("frames", frames),
        ("http2", |data| follower(StreamProtocol::Http2, data)),
        ("mqtt", |data| follower(StreamProtocol::Mqtt, data)),
        ("websocket", |data| follower(StreamProtocol::WebSocket, data)),
        ("lock_names", lock_names),
        ("postgres", database::postgres),
        ("redis", database::redis),
        ("records", records),
        ("settings", settings),
    ];
    for (name, target) in targets {
        for seed in std::fs::read_dir(format!("seeds/{name}")).unwrap() {
            target(&std::fs::read(seed.unwrap().path()).unwrap());
        }
    }
}
