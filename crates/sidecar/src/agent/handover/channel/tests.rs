use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::time::Instant;

use serde_json::Value;
use zklb_protocols::{Follower, Peer, Urgency};

use super::*;
use crate::relay::saved::SavedFlow;

/// A message on each line: its JSON and, after a tab, any payload.
const SAMPLE: &str = include_str!("../../../../../../tests/samples/handover/1.txt");

fn sample() -> impl Iterator<Item = (&'static str, &'static str)> {
    SAMPLE.lines().map(|line| line.split_once('\t').unwrap_or((line, "")))
}

fn streams_of_the_sample(wanted: usize) -> Vec<SavedStream> {
    let streams = |(json, payload): (&str, &str)| match decode(json.as_bytes(), payload.as_bytes())
    {
        Ok(Message::Streams { role, streams }) if role == wanted => Some(streams),
        _ => None,
    };
    sample().find_map(streams).unwrap()
}

/// Whether `whole` has all that `part` has. A later release may add fields.
fn covers(whole: &Value, part: &Value) -> bool {
    match (whole, part) {
        (Value::Object(whole), Value::Object(part)) => {
            part.iter().all(|(key, part)| whole.get(key).is_some_and(|it| covers(it, part)))
        }
        (Value::Array(whole), Value::Array(part)) => {
            whole.len() == part.len()
                && whole.iter().zip(part).all(|(whole, part)| covers(whole, part))
        }
        _ => whole == part,
    }
}

#[test]
fn version_1_is_read_whole() {
    for (json, payload) in sample() {
        let encoded = encode(&decode(json.as_bytes(), payload.as_bytes()).unwrap()).unwrap();
        let (again, rest) = encoded[8..].split_at(encoded.len() - 8 - payload.len());
        assert_eq!(
            encoded[..8],
            [again.len() as u32, rest.len() as u32].map(u32::to_be_bytes).concat()
        );
        assert!(
            covers(&serde_json::from_slice(again).unwrap(), &serde_json::from_str(json).unwrap()),
            "{json}"
        );
        assert_eq!(rest, payload.as_bytes());
    }
    let SavedStream { from_client, from_server, .. } = &streams_of_the_sample(0)[1];
    assert_eq!([&from_client.backlog[..], &from_server.backlog], [&b"PING"[..], b"+PONG"]);
}

#[test]
fn a_follower_of_version_1_finds_the_end_of_the_frame_that_was_under_way() {
    let requests = [&b"\0\0\x08\x07"[..], b"\x88\x02\x03\xf4", b"\xe0\x0b\x9c"];
    for (stream, request) in streams_of_the_sample(1).into_iter().zip(requests) {
        let now = Instant::now();
        let mut follower = Follower::restore(*stream.follower.unwrap(), now);
        follower.set_request(Some(Urgency::Prompt), now);
        let mut output = Vec::new();
        for bytes in [&b""[..], b"\x01x\x81"] {
            follower.pass(
                Peer::Server,
                bytes,
                now + Duration::from_secs(1),
                |passed, insertion| {
                    output.extend([passed, &insertion.bytes].concat());
                    passed.len()
                },
            );
        }
        assert!(output.starts_with(&[b"\x01x", request].concat()), "{}", output.escape_ascii());
    }
}

#[tokio::test]
async fn descriptors_stay_with_a_message_that_takes_many_writes() {
    let (near, far) = Channel::pair().unwrap();
    let (mut reader, writer) = io::pipe().unwrap();
    let backlog = Bytes::from(vec![7; 3 << 20]);
    let from_server = SavedFlow {
        backlog_length: backlog.len(),
        backlog: backlog.clone(),
        ..SavedFlow::default()
    };
    let message = Message::Streams {
        role: 0,
        streams: vec![SavedStream { from_server, ..SavedStream::default() }],
    };
    let send = async {
        near.send(&message, &[writer.as_fd(); MAX_DESCRIPTORS]).await.unwrap();
        near.send(&Message::End, &[]).await.unwrap();
    };
    let ((), received) = tokio::join!(send, async { [far.receive().await, far.receive().await] });
    let [(Message::Streams { streams, .. }, mut descriptors), (Message::End, none)] =
        received.map(Result::unwrap)
    else {
        panic!("other messages came");
    };
    assert_eq!((descriptors.len(), none.len()), (MAX_DESCRIPTORS, 0));
    assert!(streams[0].from_server.backlog == backlog);
    io::PipeWriter::from(descriptors.pop().unwrap()).write_all(b"x").unwrap();
    assert_eq!(reader.read(&mut [0; 2]).unwrap(), 1);

    drop(near);
    assert!(matches!(far.receive().await, Err(HandoverError::Gone)));
}

#[test]
fn a_backlog_that_is_cut_short_is_an_error() {
    let json = br#"{"type":"streams","role":0,"streams":[{"from_client":{"backlog_length":5}}]}"#;
    assert!(matches!(decode(json, b"four"), Err(HandoverError::Malformed(_))));
}
