//! Fixed bytes of each format, which every later release must read as these tests say. Add samples, and change none.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use serde_json::Value;
use tempfile::NamedTempFile;
use zklb_balance::Count;
use zklb_client::{BreakerMode, Policy};
use zklb_localzk::free_port;
use zklb_registry::{Directory, Document, Protocol, Record, Registry, Service, State};
use zklb_testkit::in_time;
use zklb_wire::{
    Ask, Capabilities, Frame, GoodbyeReason, Hello, Metadata, Origin, Reason, SessionId, Status,
};

/// The bytes of each frame of the first release, by name.
pub(crate) fn released_frames() -> BTreeMap<&'static str, BytesMut> {
    by_name(include_str!("../samples/1/frames.txt"))
}

fn by_name(samples: &str) -> BTreeMap<&str, BytesMut> {
    let byte = |pair: &[u8]| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap();
    let lines = samples.lines().map(|line| line.split_once(' ').unwrap());
    lines.map(|(name, hex)| (name, hex.trim().as_bytes().chunks(2).map(byte).collect())).collect()
}

fn frames() -> BTreeMap<String, Frame> {
    let state = Bytes::from("st");
    let payload = Bytes::from("hi");
    let count = Count { connections: 3, weight: 2.try_into().unwrap(), ramp: 50, revision: 7 };
    let capabilities = Capabilities::default();
    let hello = Hello {
        session: SessionId::from_bytes(*b"0123456789abcdef"),
        heartbeat: Duration::from_secs(2),
        ask: Ask::Session { ceiling: 2.5 },
        service: "work".into(),
        zone: "a".into(),
        state: state.clone(),
        stream: None,
        capabilities,
        key: None,
    };
    let [source, destination] = ["10.0.0.9:40000", "10.0.0.1:7000"].map(|it| it.parse().unwrap());
    let stream = Some(Origin { source, destination, bound: true });
    let timeout = Some(Duration::from_millis(200));
    let single = [
        ("hello-stream", Frame::from(Hello { ask: Ask::ANY_SEAT, stream, ..hello.clone() })),
        ("hello", Frame::from(hello)),
        ("seat", Frame::Seat { count, capabilities }),
        ("keep", Frame::Keep { state: state.clone() }),
        ("welcome", Frame::Welcome { count, max_payload: 8 << 20, capabilities }),
        (
            "request",
            Frame::Request {
                id: 1,
                timeout,
                metadata: Default::default(),
                payload: payload.clone(),
            },
        ),
        ("push", Frame::Push(payload.clone())),
        ("ping", Frame::Ping),
        ("pong", Frame::Pong),
        ("state", Frame::State(state)),
        ("move", Frame::Move { level: 1.5, load: 4.0 }),
        ("leave", Frame::Leave),
        ("stay", Frame::Stay { bound: true }),
    ];
    let refusals = {
        use Reason::*;
        [Other, AboveCeiling, Full, Draining, WrongService, BadHello, NotLeader, Down, Tls]
            .map(|reason| Frame::Refusal { reason, count, message: "no".into() })
    };
    let replies = {
        use Status::*;
        [Ok, Failed, Panicked, BadRequest, Overloaded, Expired].map(|status| Frame::Reply {
            id: 1,
            status,
            payload: payload.clone(),
        })
    };
    let goodbyes = [
        GoodbyeReason::Other,
        GoodbyeReason::Draining,
        GoodbyeReason::Violation,
        GoodbyeReason::Moved,
    ]
    .map(|reason| Frame::Goodbye { reason, message: "bye".into() });

    let mut frames = BTreeMap::from(single.map(|(name, frame)| (name.into(), frame)));
    for (kind, coded) in [("refusal", &refusals[..]), ("reply", &replies), ("goodbye", &goodbyes)] {
        frames.extend(
            (0..).zip(coded).map(|(code, frame)| (format!("{kind}-{code}"), frame.clone())),
        );
    }
    frames
}

/// A later release may add fields, so what it writes need only begin as the sample does.
#[test]
fn frames_are_read_and_written_as_in_version_1() {
    let mut meanings = frames();
    for (name, sample) in released_frames() {
        let frame = meanings.remove(name).unwrap();
        let mut written = BytesMut::new();
        assert_eq!(
            Frame::decode(&mut sample.clone(), 1024).unwrap().as_ref(),
            Some(&frame),
            "{name}"
        );
        frame.encode(&mut written);
        assert!(written[4..].starts_with(&sample[4..]), "{name}");
    }
    assert!(meanings.is_empty(), "{meanings:?}");
}

#[test]
fn the_frames_of_features_are_read_and_written_as_in_their_sample() {
    let mut frames = frames();
    let mut metadata = Metadata::default();
    metadata.insert("k", "vv");
    let Some(Frame::Seat { count, .. }) = frames.remove("seat") else { panic!() };
    let Some(Frame::Hello(hello)) = frames.remove("hello") else { panic!() };
    let concurrent = Capabilities::CLIENT.answer(64.try_into().ok());
    let timeout = Some(Duration::from_millis(200));
    let meanings = BTreeMap::from([
        ("hello", Hello { capabilities: Capabilities::CLIENT, ..*hello }.into()),
        ("seat", Frame::Seat { count, capabilities: Capabilities::SERVER }),
        ("welcome", Frame::Welcome { count, max_payload: 8 << 20, capabilities: concurrent }),
        ("refusal-9", Frame::Refusal { reason: Reason::Denied, count, message: "no".into() }),
        ("goodbye-4", Frame::Goodbye { reason: GoodbyeReason::Closed, message: "bye".into() }),
        ("request", Frame::Request { id: 1, timeout, metadata, payload: "hi".into() }),
        ("cancel", Frame::Cancel(1)),
        ("running", Frame::Running(1)),
        ("credentials", Frame::Credentials("pw".into())),
    ]);
    let samples = by_name(include_str!("../samples/features/1.txt"));
    assert!(samples.keys().eq(meanings.keys()));
    for ((name, sample), meaning) in samples.into_iter().zip(meanings.into_values()) {
        assert_eq!(
            Frame::decode(&mut sample.clone(), 1024).unwrap().as_ref(),
            Some(&meaning),
            "{name}"
        );
        let mut written = BytesMut::new();
        meaning.encode(&mut written);
        assert_eq!(written, sample, "{name}");
    }
}

fn record(address: &str, protocol: Protocol, change: impl FnOnce(&mut Record)) -> Record {
    let mut record = Record::new(address.parse().unwrap(), protocol);
    change(&mut record);
    record
}

/// As far as the cache file keeps it.
fn cached_server() -> Record {
    record("10.0.0.5:18080", Protocol::Framed, |it| {
        it.tls = true;
        it.weight = 2.try_into().unwrap();
        it.zone = Some("a".into());
    })
}

#[test]
fn a_record_is_read_and_written_as_in_version_1() {
    let sample = include_bytes!("../samples/1/record.json");
    let mut meaning = cached_server();
    meaning.connections = 3;
    meaning.max_connections = Some(1000);
    meaning.revision = 1_798_218_053_020_417;
    meaning.ramp = 50;
    meaning.state = State::Draining;
    assert_eq!(Record::decode(sample, sample.len()).unwrap(), meaning);

    fn holds(new: &Value, old: &Value) -> bool {
        old.as_object().map_or(new == old, |old| old.iter().all(|(key, old)| holds(&new[key], old)))
    }
    let sample: Value = serde_json::from_slice(sample).unwrap();
    let written = meaning.encode("work", sample["id"].as_str().unwrap(), 1_798_218_053_020);
    assert!(holds(&serde_json::from_slice(&written).unwrap(), &sample));
}

#[test]
fn settings_are_read_as_in_version_1() {
    let document = Document::decode(include_bytes!("../samples/1/settings.json")).unwrap();
    assert_eq!(document.faults(), []);
    let all = document.for_service();
    let own = document.for_server(&cached_server().address);
    assert_eq!((own.weight, own.breaker), (NonZeroU32::new(5), Some(BreakerMode::Open)));
    assert_eq!((all.weight, all.breaker), (None, Some(BreakerMode::Closed)));
    assert_eq!((&all.policy, all.rebalance), (&Some(Policy::RoundRobin), Some(false)));
    assert_eq!((all.max_requests, all.max_in_flight), (Some(None), Some(NonZeroU32::new(200))));
    assert_eq!(
        [all.max_connections, all.breaker_calls, all.breaker_dials],
        [100, 30, 4].map(NonZeroU32::new)
    );
    assert_eq!([all.max_queued, all.retries, all.retry_floor], [8, 1, 5].map(Some));
    assert_eq!(
        [
            all.rebalance_rate,
            all.rebalance_tolerance,
            all.retry_budget,
            all.breaker_threshold,
            all.hash_bound.flatten()
        ],
        [20.0, 0.02, 0.1, 0.25, 1.25].map(Some)
    );
    assert_eq!(
        [
            all.heartbeat,
            all.timeout.flatten(),
            all.hello_timeout,
            all.connect_timeout,
            all.drain_timeout,
            all.breaker_window,
            all.breaker_pause
        ],
        [500, 200, 3000, 15_000, 90_000, 20_000, 7000].map(|ms| Some(Duration::from_millis(ms)))
    );
}

#[tokio::test]
async fn a_cache_file_is_read_as_in_version_1() {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, include_bytes!("../samples/1/cache.json")).unwrap();
    let nowhere = Service::new(&format!("127.0.0.1:{}", free_port().unwrap()), "work").unwrap();
    let directory = Directory::cached(&Registry::open(nowhere), file.path().into());
    in_time("the cache file", directory.changes().changed()).await.unwrap();

    let snapshot = directory.snapshot();
    let read = Vec::from_iter(snapshot.entries().iter().map(|it| (it.created, it.record.clone())));
    assert_eq!(read, [(7, cached_server()), (9, record("[fd00::6]:6379", Protocol::Tcp, |_| {}))]);
}
