//! Encodes one frame.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU16;
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use zklb_balance::Count;

use super::{GOODBYE_REASONS, LENGTH_BYTES, MAGIC, STATUSES, kind};
use crate::capabilities::{Capabilities, Feature};
use crate::frame::{Ask, Frame, Hello, Origin, Reason, VERSION, WantedKey};
use crate::length_prefix::{put_bytes, put_text};
use crate::metadata::Metadata;

/// Writes all of `frame` but its payload, which it returns for the caller to copy or share.
pub(crate) fn put_head(frame: Frame, dst: &mut BytesMut) -> Bytes {
    let start = dst.len();
    dst.put_u32(0);
    let tail = put_fields(frame, dst);
    // A length that does not fit saturates, so the peer refuses the frame and cannot misread it.
    let size = u32::try_from(dst.len() - start - LENGTH_BYTES + tail.len()).unwrap_or(u32::MAX);
    dst[start..start + LENGTH_BYTES].copy_from_slice(&size.to_be_bytes());
    tail
}

/// Writes the frame's kind and fields, and returns its payload.
#[inline]
fn put_fields(frame: Frame, dst: &mut BytesMut) -> Bytes {
    let mut tail = Bytes::new();
    match frame {
        Frame::Hello(hello) => {
            dst.put_u8(kind::HELLO);
            put_hello(&hello, dst);
        }
        Frame::Seat { count, capabilities } => {
            dst.put_u8(kind::SEAT);
            put_count(count, dst);
            put_capabilities(capabilities, dst);
        }
        Frame::Credentials(credentials) => {
            dst.put_u8(kind::CREDENTIALS);
            put_bytes(&credentials, dst);
        }
        Frame::Keep { state } => {
            dst.put_u8(kind::KEEP);
            put_bytes(&state, dst);
        }
        Frame::Welcome { count, max_payload, capabilities } => {
            dst.put_u8(kind::WELCOME);
            put_count(count, dst);
            dst.put_u32(max_payload);
            put_capabilities(capabilities, dst);
        }
        Frame::Refusal { reason, count, message } => {
            dst.put_slice(&[kind::REFUSAL, code(reason, Reason::ALL)]);
            put_count(count, dst);
            put_text(&message, dst);
        }
        Frame::Request { id, timeout, metadata, payload } => {
            put_request(id, timeout, &metadata, dst);
            tail = payload;
        }
        Frame::Cancel(id) => {
            dst.put_u8(kind::CANCEL);
            dst.put_u64(id);
        }
        Frame::Reply { id, status, payload } => {
            dst.put_u8(kind::REPLY);
            dst.put_u64(id);
            dst.put_u8(code(status, &STATUSES));
            tail = payload;
        }
        Frame::Push(payload) => {
            dst.put_u8(kind::PUSH);
            tail = payload;
        }
        Frame::Ping => dst.put_u8(kind::PING),
        Frame::Pong => dst.put_u8(kind::PONG),
        Frame::Running(id) => {
            dst.put_u8(kind::RUNNING);
            dst.put_u64(id);
        }
        Frame::Goodbye { reason, message } => {
            dst.put_slice(&[kind::GOODBYE, code(reason, &GOODBYE_REASONS)]);
            put_text(&message, dst);
        }
        Frame::State(state) => {
            dst.put_u8(kind::STATE);
            put_bytes(&state, dst);
        }
        Frame::Move { level, load } => {
            dst.put_u8(kind::MOVE);
            dst.put_f64(level);
            dst.put_f64(load);
        }
        Frame::Leave => dst.put_u8(kind::LEAVE),
        Frame::Stay { bound } => dst.put_slice(&[kind::STAY, bound.into()]),
        Frame::Credit { id, bytes } => {
            dst.put_u8(kind::CREDIT);
            dst.put_u64(id);
            dst.put_u32(bytes);
        }
        Frame::Part { id, payload } => {
            dst.put_u8(kind::PART);
            dst.put_u64(id);
            tail = payload;
        }
        Frame::End { id, status, message } => {
            dst.put_u8(kind::END);
            dst.put_u64(id);
            dst.put_u8(code(status, &STATUSES));
            put_text(&message, dst);
        }
        Frame::Follow { ticket, owner } => {
            dst.put_u8(kind::FOLLOW);
            dst.put_u64(ticket);
            put_text(&owner, dst);
        }
        Frame::CatchUp => dst.put_u8(kind::CATCH_UP),
    }
    tail
}

fn put_request(id: u64, timeout: Option<Duration>, metadata: &Metadata, dst: &mut BytesMut) {
    dst.put_u8(if metadata.is_empty() { kind::REQUEST } else { kind::REQUEST_WITH_METADATA });
    dst.put_u64(id);
    // A timeout that does not fit is sent as no timeout, so that the server never drops a request early.
    let millis = timeout.map_or(0, |timeout| timeout.as_nanos().div_ceil(1_000_000).max(1));
    dst.put_u32(millis.try_into().unwrap_or(0));
    if !metadata.is_empty() {
        put_bytes(metadata.as_bytes(), dst);
    }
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
    put_capabilities(hello.capabilities.with(Feature::Keyed, hello.key.is_some()), dst);
    if let Some(WantedKey { name, ticket, is_handover }) = &hello.key {
        put_bytes(name, dst);
        dst.put_u64(*ticket);
        dst.put_u8((*is_handover).into());
    }
}

fn put_capabilities(capabilities: Capabilities, dst: &mut BytesMut) {
    if capabilities != Capabilities::default() {
        dst.put_u32(capabilities.features);
        dst.put_u16(capabilities.concurrency.map_or(0, NonZeroU16::get));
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
