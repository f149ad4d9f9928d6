//! Decodes one frame.

use std::net::{Ipv6Addr, SocketAddr};
use std::num::{NonZeroU16, NonZeroU32};
use std::time::Duration;

use bytes::{Buf, Bytes};
use zklb_balance::Count;

use super::{FrameError, GOODBYE_REASONS, MAGIC, STATUSES, kind};
use crate::capabilities::{Capabilities, Feature};
use crate::frame::{
    Ask, Frame, GoodbyeReason, Hello, MAX_CREDENTIALS, MAX_STATE, Origin, Reason, Status, VERSION,
    WantedKey,
};
use crate::metadata::{MAX_METADATA, Metadata};
use crate::session_id::SessionId;

/// Decodes the bytes that follow a frame's length. Any bytes after the last field are ignored, so that later releases
/// can add fields.
pub(super) fn frame(mut body: Bytes) -> Result<Frame, FrameError> {
    Ok(match body.try_get_u8()? {
        kind @ (kind::REQUEST | kind::REQUEST_WITH_METADATA) => Frame::Request {
            id: body.try_get_u64()?,
            timeout: Some(get_millis(&mut body)?).filter(|timeout| !timeout.is_zero()),
            metadata: match kind {
                kind::REQUEST => Metadata::default(),
                _ => get_metadata(&mut body)?,
            },
            payload: body,
        },
        kind::REPLY => Frame::Reply {
            id: body.try_get_u64()?,
            status: get_code(&mut body, &STATUSES)?.unwrap_or(Status::Failed),
            payload: body,
        },
        kind::PUSH => Frame::Push(body),
        kind::PING => Frame::Ping,
        kind::PONG => Frame::Pong,
        kind::HELLO => get_hello(&mut body)?.into(),
        kind::SEAT => {
            Frame::Seat { count: get_count(&mut body)?, capabilities: get_capabilities(&mut body) }
        }
        kind::WELCOME => Frame::Welcome {
            count: get_count(&mut body)?,
            max_payload: body.try_get_u32()?,
            capabilities: get_capabilities(&mut body),
        },
        kind::CANCEL => Frame::Cancel(body.try_get_u64()?),
        kind::RUNNING => Frame::Running(body.try_get_u64()?),
        kind::CREDENTIALS => Frame::Credentials(get_up_to(MAX_CREDENTIALS, &mut body)?),
        kind::KEEP => Frame::Keep { state: get_up_to(MAX_STATE, &mut body)? },
        kind::REFUSAL => Frame::Refusal {
            reason: get_code(&mut body, Reason::ALL)?.unwrap_or(Reason::Other),
            count: get_count(&mut body)?,
            message: get_text(&mut body)?,
        },
        kind::GOODBYE => Frame::Goodbye {
            reason: get_code(&mut body, &GOODBYE_REASONS)?.unwrap_or(GoodbyeReason::Other),
            message: get_text(&mut body)?,
        },
        kind::STATE => Frame::State(get_up_to(MAX_STATE, &mut body)?),
        kind::MOVE => Frame::Move { level: get_load(&mut body)?, load: get_load(&mut body)? },
        kind::LEAVE => Frame::Leave,
        kind::STAY => Frame::Stay { bound: body.try_get_u8()? != 0 },
        kind::CREDIT => Frame::Credit { id: body.try_get_u64()?, bytes: body.try_get_u32()? },
        kind::PART => Frame::Part { id: body.try_get_u64()?, payload: body },
        kind::END => Frame::End {
            id: body.try_get_u64()?,
            status: get_code(&mut body, &STATUSES)?.unwrap_or(Status::Failed),
            message: get_text(&mut body)?,
        },
        kind::FOLLOW => Frame::Follow { ticket: body.try_get_u64()?, owner: get_text(&mut body)? },
        kind::CATCH_UP => Frame::CatchUp,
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
    let service = get_text(body)?;
    let zone = get_text(body)?;
    let state = get_up_to(MAX_STATE, body)?;
    let stream = match body.try_get_u8()? {
        0 => None,
        1 => Some(Origin {
            source: get_endpoint(body)?,
            destination: get_endpoint(body)?,
            bound: body.try_get_u8()? != 0,
        }),
        _ => return Err(FrameError::Malformed("the hello asks for neither frames nor a stream")),
    };
    let capabilities = get_capabilities(body);
    let key = capabilities.has(Feature::Keyed).then(|| get_key(body)).transpose()?;
    let capabilities = capabilities.with(Feature::Keyed, false);
    Ok(Hello { session, heartbeat, ask, service, zone, state, stream, capabilities, key })
}

fn get_key(body: &mut Bytes) -> Result<WantedKey, FrameError> {
    Ok(WantedKey {
        name: get_bytes(body)?.into(),
        ticket: body.try_get_u64()?,
        is_handover: body.try_get_u8()? != 0,
    })
}

/// A peer with no features leaves these fields out.
fn get_capabilities(rest: &mut Bytes) -> Capabilities {
    let features = rest.try_get_u32().unwrap_or(0);
    Capabilities { features, concurrency: rest.try_get_u16().ok().and_then(NonZeroU16::new) }
}

fn get_metadata(body: &mut Bytes) -> Result<Metadata, FrameError> {
    let bytes = get_bytes(body)?;
    if bytes.len() > MAX_METADATA {
        return Err(FrameError::TooLarge { limit: MAX_METADATA });
    }
    Metadata::parse(&bytes).ok_or(FrameError::Malformed("metadata is not pairs of texts"))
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

/// Reads a field with a two-byte length. It is copied, so that keeping it does not keep the whole read buffer alive.
fn get_bytes(body: &mut Bytes) -> Result<Vec<u8>, FrameError> {
    let mut bytes = vec![0; body.try_get_u16()?.into()];
    body.try_copy_to_slice(&mut bytes)?;
    Ok(bytes)
}

fn get_text(body: &mut Bytes) -> Result<String, FrameError> {
    String::from_utf8(get_bytes(body)?).map_err(|_| FrameError::Malformed("text is not UTF-8"))
}

fn get_up_to(limit: usize, body: &mut Bytes) -> Result<Bytes, FrameError> {
    let bytes = Some(get_bytes(body)?).filter(|bytes| bytes.len() <= limit);
    bytes.map(Bytes::from).ok_or(FrameError::TooLarge { limit })
}
