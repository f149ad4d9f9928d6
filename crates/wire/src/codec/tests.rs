use std::net::IpAddr;
use std::num::{NonZeroU16, NonZeroU32};
use std::time::Duration;

use bytes::Bytes;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use zklb_balance::Count;

use super::*;
use crate::{
    Ask, Capabilities, Hello, MAX_METADATA, MAX_STATE, Metadata, Origin, Reason, SessionId,
    WantedKey,
};

fn count() -> impl Strategy<Value = Count> {
    (any::<(u32, NonZeroU32, u64)>(), 1..=100u8).prop_map(
        |((connections, weight, revision), ramp)| Count { connections, weight, ramp, revision },
    )
}

fn payload() -> impl Strategy<Value = Bytes> {
    vec(any::<u8>(), 0..200).prop_map(Bytes::from)
}

fn capabilities() -> impl Strategy<Value = Capabilities> {
    let any = any::<(u32, Option<NonZeroU16>)>()
        .prop_map(|(features, concurrency)| Capabilities { features, concurrency });
    prop_oneof![Just(Capabilities::default()), any]
}

fn metadata() -> impl Strategy<Value = Metadata> {
    vec((".{0,5}", ".{0,9}"), 0..3).prop_map(|pairs| {
        let mut metadata = Metadata::default();
        pairs.iter().for_each(|(key, value)| metadata.insert(key, value));
        metadata
    })
}

fn hello() -> impl Strategy<Value = Hello> {
    let ask = prop_oneof![
        select(&[Ask::ANY_SEAT, Ask::ANY_LOAD, Ask::COUNT]),
        (0.0..1e9).prop_map(|ceiling| Ask::Session { ceiling }),
        (0.0..1e9).prop_map(|ceiling| Ask::Seat { ceiling }),
    ];
    let endpoint =
        || any::<(IpAddr, u16)>().prop_map(|(ip, port)| (ip.to_canonical(), port).into());
    let origin = (endpoint(), endpoint(), any::<bool>())
        .prop_map(|(source, destination, bound)| Origin { source, destination, bound });
    let stream = prop::option::of(origin);
    let key = prop::option::of(
        (payload(), any::<(u64, bool)>()).prop_map(|(name, (ticket, is_handover))| WantedKey {
            name,
            ticket,
            is_handover,
        }),
    );
    (any::<([u8; 16], u32)>(), ask, ".{0,20}", ".{0,5}", payload(), stream, capabilities(), key)
        .prop_map(|((id, millis), ask, service, zone, state, stream, capabilities, key)| Hello {
            session: SessionId(id),
            heartbeat: Duration::from_millis(millis.into()),
            ask,
            service,
            zone,
            state,
            stream,
            capabilities: capabilities.with(crate::Feature::Keyed, false),
            key,
        })
}

fn frame() -> impl Strategy<Value = Frame> {
    prop_oneof![
        select(&[Frame::Leave, Frame::Ping, Frame::Pong, Frame::CatchUp]),
        any::<(u64, u32)>().prop_map(|(id, bytes)| Frame::Credit { id, bytes }),
        (any::<u64>(), payload()).prop_map(|(id, payload)| Frame::Part { id, payload }),
        (any::<u64>(), select(&STATUSES), ".{0,20}").prop_map(|(id, status, message)| Frame::End {
            id,
            status,
            message
        }),
        (any::<u64>(), ".{0,20}").prop_map(|(ticket, owner)| Frame::Follow { ticket, owner }),
        payload().prop_map(|state| Frame::Keep { state }),
        payload().prop_map(Frame::State),
        (0.0..1e9, 0.0..1e9).prop_map(|(level, load)| Frame::Move { level, load }),
        any::<bool>().prop_map(|bound| Frame::Stay { bound }),
        hello().prop_map(Frame::from),
        (count(), capabilities())
            .prop_map(|(count, capabilities)| Frame::Seat { count, capabilities }),
        payload().prop_map(Frame::Credentials),
        any::<u64>().prop_map(Frame::Cancel),
        any::<u64>().prop_map(Frame::Running),
        payload().prop_map(Frame::Push),
        (count(), any::<u32>(), capabilities()).prop_map(|(count, max_payload, capabilities)| {
            Frame::Welcome { count, max_payload, capabilities }
        }),
        (select(Reason::ALL), count(), ".{0,20}")
            .prop_map(|(reason, count, message)| Frame::Refusal { reason, count, message }),
        (any::<u64>(), prop::option::of(1..=u32::MAX), metadata(), payload()).prop_map(
            |(id, millis, metadata, payload)| {
                let timeout = millis.map(|millis| Duration::from_millis(millis.into()));
                Frame::Request { id, timeout, metadata, payload }
            }
        ),
        (any::<u64>(), select(&STATUSES), payload())
            .prop_map(|(id, status, payload)| Frame::Reply { id, status, payload }),
        (select(&GOODBYE_REASONS), ".{0,20}")
            .prop_map(|(reason, message)| Frame::Goodbye { reason, message }),
    ]
}

fn encode(frames: impl IntoIterator<Item = Frame>) -> BytesMut {
    let mut bytes = BytesMut::new();
    frames.into_iter().for_each(|frame| frame.encode(&mut bytes));
    bytes
}

fn decode(bytes: &[u8]) -> Result<Option<Frame>, FrameError> {
    Frame::decode(&mut bytes.into(), 1024)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn frames_survive_however_the_stream_is_cut(frames in vec(frame(), 0..10), step in 1..64usize) {
        let mut buffer = BytesMut::new();
        let mut decoded = Vec::new();
        for piece in encode(frames.clone()).chunks(step) {
            buffer.put(piece);
            while let Some(frame) = Frame::decode(&mut buffer, 1024)? {
                decoded.push(frame);
            }
        }
        prop_assert_eq!(decoded, frames);
        prop_assert!(buffer.is_empty());
    }

    #[test]
    fn a_damaged_frame_is_an_error_or_a_frame_that_round_trips(
        frame in frame(),
        damage in vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let mut bytes = encode([frame]);
        for (at, byte) in damage {
            *at.get_mut(&mut bytes) = byte;
        }
        if let Ok(Some(frame)) = decode(&bytes) {
            prop_assert_eq!(decode(&encode([frame.clone()]))?, Some(frame));
        }
    }
}

#[test]
fn a_hello_has_the_documented_bytes() {
    let hello = Hello {
        session: SessionId(*b"0123456789abcdef"),
        heartbeat: Duration::from_secs(2),
        ask: Ask::ANY_LOAD,
        service: "work".into(),
        zone: String::new(),
        state: Bytes::new(),
        stream: None,
        capabilities: Capabilities::default(),
        key: None,
    };
    let bytes =
        b"\0\0\0\x2e\x01ZKLB\x010123456789abcdef\0\0\x07\xd0\0\x7f\xf0\0\0\0\0\0\0\0\x04work\0\0\0\0\0";
    assert_eq!(encode([hello.into()]), &bytes[..]);
}

#[test]
fn a_timeout_never_travels_as_a_shorter_one() {
    let nanos = Duration::from_nanos;
    let millis = |n| Some(Duration::from_millis(n));
    let request = |timeout| Frame::Request {
        id: 1,
        timeout,
        metadata: Default::default(),
        payload: Bytes::new(),
    };
    for (sent, read) in
        [(nanos(0), millis(1)), (nanos(1_000_001), millis(2)), (Duration::MAX, None)]
    {
        assert_eq!(decode(&encode([request(Some(sent))])).unwrap(), Some(request(read)));
    }
}

#[test]
fn an_http_request_is_refused_at_its_fourth_byte() {
    assert!(matches!(decode(b"GET "), Err(FrameError::TooLarge { .. })));
}

#[test]
fn a_payload_of_exactly_the_limit_fits() {
    let carrying = |size| {
        let payload = Bytes::from(vec![0; size]);
        [
            Frame::Request {
                id: 1,
                timeout: None,
                metadata: Default::default(),
                payload: payload.clone(),
            },
            Frame::Reply { id: 1, status: Status::Ok, payload: payload.clone() },
            Frame::Push(payload),
        ]
    };
    for (fits, over) in carrying(1024).into_iter().zip(carrying(1025)) {
        assert_eq!(decode(&encode([fits.clone()])).unwrap(), Some(fits));
        assert!(matches!(decode(&encode([over])), Err(FrameError::TooLarge { .. })));
    }
}

#[test]
fn a_state_has_a_limit_of_its_own() {
    let decode = |size| Frame::decode(&mut encode([Frame::State(vec![0; size].into())]), 1 << 20);
    assert!(decode(MAX_STATE).is_ok());
    assert!(matches!(decode(MAX_STATE + 1), Err(FrameError::TooLarge { limit: MAX_STATE })));
}

#[test]
fn fields_and_codes_of_later_releases_are_tolerated() {
    let goodbye = Frame::Goodbye { reason: GoodbyeReason::Other, message: "hi".into() };
    assert_eq!(decode(b"\0\0\0\x0a\x0b\xee\0\x02himore").unwrap(), Some(goodbye));
}

#[test]
fn a_later_version_is_named() {
    assert!(matches!(decode(b"\0\0\0\x06\x01ZKLB\x07"), Err(FrameError::Version(7))));
}

#[test]
fn metadata_keeps_the_last_value_of_a_key_and_has_a_limit_of_its_own() {
    let decode = |size| {
        let mut metadata = Metadata::default();
        for (key, value) in [("a", "old"), ("", ""), ("a", &"x".repeat(size))] {
            metadata.insert(key, value);
        }
        let request = Frame::Request { id: 1, timeout: None, metadata, payload: "p".into() };
        Frame::decode(&mut encode([request]), 1 << 20)
    };
    let Ok(Some(Frame::Request { metadata, .. })) = decode(2) else { panic!() };
    assert_eq!(Vec::from_iter(metadata.iter()), [("", ""), ("a", "xx")]);
    assert!(decode(MAX_METADATA - 9).is_ok());
    assert!(matches!(decode(MAX_METADATA - 8), Err(FrameError::TooLarge { limit: MAX_METADATA })));
}
