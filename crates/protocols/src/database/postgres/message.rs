//! Reading and writing whole messages.

use std::fmt;

use bytes::{BufMut, Bytes};

use crate::database::error::excerpt;
use crate::database::{Error, Link, Socket};

pub(in crate::database) const TERMINATE: &[u8] = b"X\0\0\0\x04";
pub(super) const FOREIGN: Error = Error::Foreign("PostgreSQL");
/// No message of a login is longer than this. The server has the same limit.
pub(super) const LONGEST_IN_LOGIN: usize = 65_535;

/// A whole message, with its tag and its length.
pub(super) struct Message(pub(super) Bytes);

impl Message {
    pub(super) async fn read(link: &mut Link<impl Socket>, longest: usize) -> Result<Self, Error> {
        link.fill(5).await?;
        let length = link.input[1..].first_chunk().map_or(0, |it| u32::from_be_bytes(*it) as usize);
        if !(4..=longest).contains(&length) {
            return Err(FOREIGN);
        }
        Ok(Self(link.take(1 + length).await?))
    }

    pub(super) fn tag(&self) -> u8 {
        self.0[0]
    }

    pub(super) fn body(&self) -> &[u8] {
        &self.0[5..]
    }
}

/// Appends a message whose body is all of `parts`.
pub(super) fn put(output: &mut Vec<u8>, tag: u8, parts: &[&[u8]]) {
    output.put_u8(tag);
    output.put_u32(4 + parts.iter().map(|part| part.len() as u32).sum::<u32>());
    parts.iter().for_each(|part| output.put_slice(part));
}

pub(super) fn encode(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let mut output = Vec::new();
    put(&mut output, tag, parts);
    output
}

/// Splits a string that ends in a zero off the start of `bytes`.
pub(super) fn c_string(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let end = memchr::memchr(0, bytes)?;
    Some((&bytes[..end], &bytes[end + 1..]))
}

/// The names and values in `bytes`, each of which ends in a zero.
pub(super) fn pairs(mut bytes: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    std::iter::from_fn(move || {
        let (name, rest) = c_string(bytes)?;
        let (value, rest) = c_string(rest)?;
        bytes = rest;
        Some((name, value))
    })
}

/// The values of a DataRow or a Bind, from their count on. They end early if `bytes` do, and a null is empty.
pub(super) fn values(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    let (count, mut rest) = bytes.split_first_chunk().unwrap_or((&[0; 2], &[]));
    (0..u16::from_be_bytes(*count)).map_while(move |_| {
        let (length, after) = rest.split_first_chunk()?;
        let (value, after) = after.split_at_checked(i32::from_be_bytes(*length).max(0) as usize)?;
        rest = after;
        Some(value)
    })
}

/// The error with which a server ends a session. `code` is its SQLSTATE.
pub fn fatal_error(code: &str, text: &str) -> Vec<u8> {
    error("FATAL", code, text)
}

pub(super) fn error(severity: &str, code: &str, text: &str) -> Vec<u8> {
    let text = text.replace('\0', " ");
    encode(b'E', &[format!("S{severity}\0V{severity}\0C{code}\0M{text}\0\0").as_bytes()])
}

/// An ErrorResponse or a NoticeResponse.
#[derive(Debug, Default)]
pub(super) struct ServerError {
    pub(super) code: String,
    pub(super) text: String,
}

impl ServerError {
    pub(super) fn parse(body: &[u8]) -> Self {
        let field = |kind: u8| {
            let found = body.split(|byte| *byte == 0).find_map(|it| it.strip_prefix(&[kind]));
            excerpt(found.unwrap_or_default())
        };
        Self { code: field(b'C'), text: field(b'M') }
    }
}

impl fmt::Display for ServerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl From<ServerError> for Error {
    fn from(error: ServerError) -> Self {
        match error.code.as_str() {
            "53300" => Self::Full(error.text),
            "57P01" | "57P02" | "57P03" => Self::Unavailable(error.text),
            _ => Self::Refused(error.text),
        }
    }
}
