//! The bytes of a frame: a four-byte length, a kind, and that kind's fields, all big-endian.

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::num::NonZeroU32;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut, TryGetError};
use tokio_util::codec::{Decoder, Encoder};

use crate::frame::{
    Ask, Count, Farewell, Frame, Hello, MAX_STATE, Origin, Reason, Status, VERSION,
};
use crate::session_id::SessionId;

const MAGIC: u32 = u32::from_be_bytes(*b"ZKLB");
const LENGTH_BYTES: usize = 4;
/// The most that stands between a length and a payload: a request's kind, id and timeout.
const MAX_HEAD: usize = 13;

const HELLO: u8 = 1;
const SEAT: u8 = 2;
const KEEP: u8 = 3;
const WELCOME: u8 = 4;
const REFUSAL: u8 = 5;
const REQUEST: u8 = 6;
const REPLY: u8 = 7;
const PUSH: u8 = 8;
const PING: u8 = 9;
const PONG: u8 = 10;
const GOODBYE: u8 = 11;
const STATE: u8 = 12;
const MOVE: u8 = 13;
const LEAVE: u8 = 14;
const STAY: u8 = 15;

// A value's code is its place in its table.
const FAREWELLS: [Farewell; 4] =
    [Farewell::Other, Farewell::Draining, Farewell::Violation, Farewell::Moved];
const STATUSES: [Status; 6] = [
    Status::Ok,
    Status::Failed,
    Status::Panicked,
    Status::BadRequest,
    Status::Overloaded,
    Status::Expired,
];

/// Why bytes are not a frame.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FrameError {
    /// The frame is past the limit, or declares that it will be.
    #[error("a frame's content is over the limit of {limit} bytes")]
    TooLarge {
        /// The limit on payloads.
        limit: usize,
    },
    /// A hello of a version that this crate does not speak.
    #[error("protocol version {0} is not supported, only {VERSION}")]
    Version(u8),
    /// Anything else that breaks the format.
    #[error("malformed frame: {0}")]
    Malformed(&'static str),
    /// The stream under a `tokio_util` reader or writer failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<TryGetError> for FrameError {
    fn from(_: TryGetError) -> Self {
        Self::Malformed("it ends before its last field")
    }
}

/// Reads and writes frames. It reserves no memory for a length that is only declared.
#[derive(Clone, Copy, Debug)]
pub struct Codec {
    max_payload: usize,
}

impl Codec {
    /// A codec that reads frames with up to `max_payload` bytes of payload.
    pub fn new(max_payload: usize) -> Self {
        Self { max_payload }
    }
}

impl Decoder for Codec {
    type Item = Frame;
    type Error = FrameError;

    fn decode(&mut self, src: &mut BytesMut) -> Result<Option<Frame>, FrameError> {
        let Some(size) = declared_size(src) else { return Ok(None) };
        let limit = self.max_payload;
        if size > limit.saturating_add(MAX_HEAD) {
            return Err(FrameError::TooLarge { limit });
        }
        if missing(src) > 0 {
            return Ok(None);
        }
        src.advance(LENGTH_BYTES);
        match parse(src.split_to(size).freeze())? {
            // These two have shorter heads, so the check of the length leaves them some slack.
            Frame::Reply { payload, .. } | Frame::Push(payload) if payload.len() > limit => {
                Err(FrameError::TooLarge { limit })
            }
            frame => Ok(Some(frame)),
        }
    }
}

impl Encoder<Frame> for Codec {
    type Error = FrameError;

    fn encode(&mut self, frame: Frame, dst: &mut BytesMut) -> Result<(), FrameError> {
        let payload = put_head(frame, dst);
        dst.put(payload);
        Ok(())
    }
}

fn declared_size(src: &[u8]) -> Option<usize> {
    src.first_chunk().map(|length| u32::from_be_bytes(*length) as usize)
}

/// How many more bytes the frame at the start of `src` is known to need.
pub(crate) fn missing(src: &[u8]) -> usize {
    declared_size(src).unwrap_or(0).saturating_add(LENGTH_BYTES).saturating_sub(src.len())
}

/// Bytes after a frame's last field are ignored, so that later releases can add fields.
fn parse(mut body: Bytes) -> Result<Frame, FrameError> {
    Ok(match body.try_get_u8()? {
        HELLO => Frame::Hello(get_hello(&mut body)?),
        SEAT => Frame::Seat(get_count(&mut body)?),
        KEEP => Frame::Keep { state: get_state(&mut body)? },
        WELCOME => {
            Frame::Welcome { count: get_count(&mut body)?, max_payload: body.try_get_u32()? }
        }
        REFUSAL => Frame::Refusal {
            reason: get_code(&mut body, Reason::ALL)?.unwrap_or(Reason::Other),
            count: get_count(&mut body)?,
            message: get_text(&mut body)?,
        },
        REQUEST => Frame::Request {
            id: body.try_get_u64()?,
            timeout: Some(get_millis(&mut body)?).filter(|timeout| !timeout.is_zero()),
            payload: body,
        },
        REPLY => Frame::Reply {
            id: body.try_get_u64()?,
            status: get_code(&mut body, &STATUSES)?.unwrap_or(Status::Failed),
            payload: body,
        },
        PUSH => Frame::Push(body),
        PING => Frame::Ping,
        PONG => Frame::Pong,
        GOODBYE => Frame::Goodbye {
            farewell: get_code(&mut body, &FAREWELLS)?.unwrap_or(Farewell::Other),
            message: get_text(&mut body)?,
        },
        STATE => Frame::State(get_state(&mut body)?),
        MOVE => Frame::Move { level: get_load(&mut body)?, load: get_load(&mut body)? },
        LEAVE => Frame::Leave,
        STAY => Frame::Stay { bound: body.try_get_u8()? != 0 },
        _ => return Err(FrameError::Malformed("unknown kind")),
    })
}

fn get_hello(body: &mut Bytes) -> Result<Hello, FrameError> {
    if body.try_get_u32()? != MAGIC {
        return Err(FrameError::Malformed("the hello lacks the magic \"ZKLB\""));
    }
    match body.try_get_u8()? {
        VERSION => {}
        other => return Err(FrameError::Version(other)),
    }
    let session = SessionId(body.try_get_u128()?.to_be_bytes());
    let heartbeat = get_millis(body)?;
    let ask = match (body.try_get_u8()?, get_load(body)?) {
        (0, ceiling) => Ask::Session { ceiling },
        (1, ceiling) => Ask::Seat { ceiling },
        _ => return Err(FrameError::Malformed("the hello asks for neither session nor seat")),
    };
    let (service, zone, state) = (get_text(body)?, get_text(body)?, get_state(body)?);
    let stream = match body.try_get_u8()? {
        0 => None,
        1 => Some(Origin {
            source: get_endpoint(body)?,
            destination: get_endpoint(body)?,
            bound: body.try_get_u8()? != 0,
        }),
        _ => return Err(FrameError::Malformed("the hello asks for neither frames nor a stream")),
    };
    Ok(Hello { session, heartbeat, ask, service, zone, state, stream })
}

fn get_endpoint(body: &mut Bytes) -> Result<SocketAddr, FrameError> {
    Ok((Ipv6Addr::from_bits(body.try_get_u128()?).to_canonical(), body.try_get_u16()?).into())
}

fn get_millis(body: &mut Bytes) -> Result<Duration, FrameError> {
    Ok(Duration::from_millis(body.try_get_u32()?.into()))
}

fn get_load(body: &mut Bytes) -> Result<f64, FrameError> {
    let load = Some(body.try_get_f64()?).filter(|load| !load.is_nan());
    load.ok_or(FrameError::Malformed("a load is not a number"))
}

fn get_count(body: &mut Bytes) -> Result<Count, FrameError> {
    Ok(Count {
        connections: body.try_get_u32()?,
        weight: NonZeroU32::new(body.try_get_u32()?).ok_or(FrameError::Malformed("weight 0"))?,
        ramp: body.try_get_u8()?.clamp(1, 100),
        revision: body.try_get_u64()?,
    })
}

fn get_code<T: Copy>(body: &mut Bytes, table: &[T]) -> Result<Option<T>, FrameError> {
    Ok(table.get(usize::from(body.try_get_u8()?)).copied())
}

/// A copy, which can be kept without pinning the frames that it was read with.
fn get_bytes(body: &mut Bytes) -> Result<Vec<u8>, FrameError> {
    let mut bytes = vec![0; body.try_get_u16()?.into()];
    body.try_copy_to_slice(&mut bytes)?;
    Ok(bytes)
}

fn get_text(body: &mut Bytes) -> Result<String, FrameError> {
    String::from_utf8(get_bytes(body)?).map_err(|_| FrameError::Malformed("text is not UTF-8"))
}

fn get_state(body: &mut Bytes) -> Result<Bytes, FrameError> {
    let state = Some(get_bytes(body)?).filter(|state| state.len() <= MAX_STATE);
    state.map(Bytes::from).ok_or(FrameError::TooLarge { limit: MAX_STATE })
}

/// Writes all of `frame` but its payload, which it returns for the caller to copy or share.
pub(crate) fn put_head(frame: Frame, dst: &mut BytesMut) -> Bytes {
    let start = dst.len();
    dst.put_u32(0);
    let mut tail = Bytes::new();
    match frame {
        Frame::Hello(hello) => {
            dst.put_u8(HELLO);
            put_hello(&hello, dst);
        }
        Frame::Seat(count) => {
            dst.put_u8(SEAT);
            put_count(count, dst);
        }
        Frame::Keep { state } => {
            dst.put_u8(KEEP);
            put_bytes(&state, dst);
        }
        Frame::Welcome { count, max_payload } => {
            dst.put_u8(WELCOME);
            put_count(count, dst);
            dst.put_u32(max_payload);
        }
        Frame::Refusal { reason, count, message } => {
            dst.put_slice(&[REFUSAL, code(reason, Reason::ALL)]);
            put_count(count, dst);
            put_text(&message, dst);
        }
        Frame::Request { id, timeout, payload } => {
            dst.put_u8(REQUEST);
            dst.put_u64(id);
            // One that does not fit travels as none, so that no request is dropped early.
            let millis = timeout.map_or(0, |timeout| timeout.as_nanos().div_ceil(1_000_000).max(1));
            dst.put_u32(millis.try_into().unwrap_or(0));
            tail = payload;
        }
        Frame::Reply { id, status, payload } => {
            dst.put_u8(REPLY);
            dst.put_u64(id);
            dst.put_u8(code(status, &STATUSES));
            tail = payload;
        }
        Frame::Push(payload) => {
            dst.put_u8(PUSH);
            tail = payload;
        }
        Frame::Ping => dst.put_u8(PING),
        Frame::Pong => dst.put_u8(PONG),
        Frame::Goodbye { farewell, message } => {
            dst.put_slice(&[GOODBYE, code(farewell, &FAREWELLS)]);
            put_text(&message, dst);
        }
        Frame::State(state) => {
            dst.put_u8(STATE);
            put_bytes(&state, dst);
        }
        Frame::Move { level, load } => {
            dst.put_u8(MOVE);
            dst.put_f64(level);
            dst.put_f64(load);
        }
        Frame::Leave => dst.put_u8(LEAVE),
        Frame::Stay { bound } => dst.put_slice(&[STAY, bound.into()]),
    }
    // A length that does not fit saturates, and so is refused by the peer rather than misread.
    let size = u32::try_from(dst.len() - start - LENGTH_BYTES + tail.len()).unwrap_or(u32::MAX);
    dst[start..start + LENGTH_BYTES].copy_from_slice(&size.to_be_bytes());
    tail
}

fn put_hello(hello: &Hello, dst: &mut BytesMut) {
    dst.put_u32(MAGIC);
    dst.put_u8(VERSION);
    dst.put_slice(&hello.session.0);
    dst.put_u32(hello.heartbeat.as_millis().try_into().unwrap_or(u32::MAX));
    dst.put_u8(matches!(hello.ask, Ask::Seat { .. }).into());
    dst.put_f64(hello.ask.ceiling());
    put_text(&hello.service, dst);
    put_text(&hello.zone, dst);
    put_bytes(&hello.state, dst);
    dst.put_u8(hello.stream.is_some().into());
    if let Some(Origin { source, destination, bound }) = hello.stream {
        put_endpoint(source, dst);
        put_endpoint(destination, dst);
        dst.put_u8(bound.into());
    }
}

fn put_endpoint(endpoint: SocketAddr, dst: &mut BytesMut) {
    let ip = match endpoint.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    dst.put_u128(ip.to_bits());
    dst.put_u16(endpoint.port());
}

fn put_count(count: Count, dst: &mut BytesMut) {
    dst.put_u32(count.connections);
    dst.put_u32(count.weight.get());
    dst.put_u8(count.ramp);
    dst.put_u64(count.revision);
}

fn code<T: PartialEq>(value: T, table: &[T]) -> u8 {
    table.iter().position(|entry| *entry == value).unwrap_or(0) as u8
}

fn put_text(text: &str, dst: &mut BytesMut) {
    put_bytes(&text.as_bytes()[..text.floor_char_boundary(u16::MAX.into())], dst);
}

fn put_bytes(bytes: &[u8], dst: &mut BytesMut) {
    let length = u16::try_from(bytes.len()).unwrap_or(u16::MAX);
    dst.put_u16(length);
    dst.put_slice(&bytes[..length.into()]);
}

#[cfg(test)]
mod tests;
