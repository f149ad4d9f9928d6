//! The serialization protocol: <https://redis.io/docs/latest/develop/reference/protocol-spec/>.

use bytes::Bytes;
use memchr::memchr;
use serde::{Deserialize, Serialize};

use crate::database::error::excerpt;
use crate::database::{Error, Link, Socket};

pub(super) const FOREIGN: Error = Error::Foreign("Redis");
/// The most that is read of the replies to zklb's own commands.
const LARGEST_REPLIES: usize = 16 << 20;

/// A position in a sequence of values, which finds where each ends without keeping any.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Values {
    /// How many elements of the current value have yet to end, at whatever depth.
    open: u64,
    /// The type of the line that is being read, or zero.
    line: u8,
    /// The length or the count on that line so far.
    number: u64,
    is_null: bool,
    /// The bytes of a string that have yet to come, with its line break.
    string_left: u64,
}

/// Bytes that are not RESP.
pub(super) struct Malformed;

impl Values {
    pub(super) fn is_between_values(&self) -> bool {
        self.open == 0
    }

    /// How many bytes of a string are to come, but for the last.
    pub(super) fn data_left(&self) -> usize {
        self.string_left.saturating_sub(1).try_into().unwrap_or(usize::MAX)
    }

    /// Moves past so many of those bytes.
    pub(super) fn skip_data(&mut self, length: usize) {
        self.string_left -= length.min(self.data_left()) as u64;
    }

    /// Takes the next line for a whole value, as the server does with a command that is no array.
    pub(super) fn begin_inline(&mut self) {
        *self = Self { open: 1, line: b'+', ..Self::default() };
    }

    /// Reads `bytes` up to the end of the current value at most, and returns how many it has read.
    pub(super) fn advance(&mut self, bytes: &[u8]) -> Result<usize, Malformed> {
        let mut rest = bytes;
        self.open = self.open.max(1);
        while self.open > 0 && !rest.is_empty() {
            let has_ended = match self.string_left {
                0 => self.read_line(&mut rest)?,
                left => {
                    let length = left.min(rest.len() as u64);
                    rest = &rest[length as usize..];
                    self.string_left -= length;
                    self.string_left == 0
                }
            };
            self.open -= u64::from(has_ended);
        }
        Ok(bytes.len() - rest.len())
    }

    /// Returns whether an element has ended. The elements that it announces are added to the open ones.
    fn read_line(&mut self, rest: &mut &[u8]) -> Result<bool, Malformed> {
        if self.line == 0 {
            self.line = *rest.split_off_first().ok_or(Malformed)?;
        }
        if matches!(self.line, b'+' | b'-' | b':' | b'_' | b',' | b'#' | b'(') {
            let end = memchr(b'\n', rest);
            *rest = &rest[end.map_or(rest.len(), |end| end + 1)..];
            self.line = if end.is_some() { 0 } else { self.line };
            return Ok(end.is_some());
        }
        while let Some(byte) = rest.split_off_first() {
            match byte {
                b'0'..=b'9' if self.number < 1 << 40 => {
                    self.number = self.number * 10 + u64::from(byte - b'0');
                }
                b'-' => self.is_null = true,
                b'\r' => {}
                b'\n' => return self.end_header(),
                _ => return Err(Malformed),
            }
        }
        Ok(false)
    }

    fn end_header(&mut self) -> Result<bool, Malformed> {
        let Self { open, line, number, is_null, .. } = std::mem::take(self);
        let elements = match line {
            b'$' | b'*' if is_null => 0,
            b'$' | b'=' | b'!' => {
                self.string_left = number + 2;
                0
            }
            b'*' | b'~' | b'>' => number,
            b'%' => 2 * number,
            // An attribute comes ahead of the element that it describes.
            b'|' => 2 * number + 1,
            _ => return Err(Malformed),
        };
        self.open = open.checked_add(elements).ok_or(Malformed)?;
        Ok(self.string_left == 0)
    }
}

/// The arguments of a command, from its name on. They end early if its bytes do.
#[derive(Clone)]
pub(super) struct Arguments<'a> {
    rest: &'a [u8],
    is_inline: bool,
}

impl<'a> Arguments<'a> {
    /// `None` for an inline command that has quotes, or anything else that the server might split in another way.
    pub(super) fn of(command: &'a [u8]) -> Option<Self> {
        let is_plain = |byte: &u8| {
            byte.is_ascii_graphic() && !b"'\"".contains(byte) || b" \t\r\n".contains(byte)
        };
        match command {
            [b'*', ..] => Some(Self { rest: after_line(command)?, is_inline: false }),
            _ => command.iter().all(is_plain).then_some(Self { rest: command, is_inline: true }),
        }
    }
}

impl<'a> Iterator for Arguments<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        if self.is_inline {
            self.rest = self.rest.trim_ascii_start();
            let length = self.rest.iter().take_while(|byte| !byte.is_ascii_whitespace()).count();
            return self.rest.split_off(..length).filter(|word| !word.is_empty());
        }
        let digits = self.rest.strip_prefix(b"$")?.iter().take_while(|byte| byte.is_ascii_digit());
        let length = digits.fold(0_usize, |length, digit| {
            length.saturating_mul(10).saturating_add(usize::from(digit - b'0'))
        });
        let (argument, rest) = after_line(self.rest)?.split_at_checked(length)?;
        self.rest = rest.get(2..).unwrap_or_default();
        Some(argument)
    }
}

fn after_line(bytes: &[u8]) -> Option<&[u8]> {
    bytes.get(bytes.iter().position(|byte| *byte == b'\n')? + 1..)
}

pub(super) fn encode(arguments: &[&[u8]]) -> Vec<u8> {
    let mut command = format!("*{}\r\n", arguments.len()).into_bytes();
    for argument in arguments {
        command.extend(format!("${}\r\n", argument.len()).as_bytes());
        command.extend(*argument);
        command.extend(b"\r\n");
    }
    command
}

pub(super) fn is_error(reply: &[u8]) -> bool {
    matches!(reply, [b'-' | b'!', ..])
}

/// Sends `count` commands, and returns their replies. If any is an error, it fails once all have been read.
pub(super) async fn converse(
    link: &mut Link<impl Socket>,
    commands: &[u8],
    count: usize,
) -> Result<Vec<Bytes>, Error> {
    link.send_while_reading(commands, LARGEST_REPLIES).await?;
    let mut replies = Vec::new();
    let mut values = Values::default();
    let mut length = 0;
    while replies.len() < count {
        match link.fill(length + 1).await {
            // A server that is full says so, and hangs up.
            Err(_) if replies.iter().any(|reply: &Bytes| is_error(reply)) => break,
            filled => filled?,
        }
        length += values.advance(&link.input[length..]).map_err(|_| FOREIGN)?;
        if values.is_between_values() {
            replies.push(link.take(std::mem::take(&mut length)).await?);
        } else if length > LARGEST_REPLIES {
            return Err(FOREIGN);
        }
    }
    replies.iter().find(|reply| is_error(reply)).map(|it| error(it)).map_or(Ok(replies), Err)
}

fn error(reply: &[u8]) -> Error {
    let text = excerpt(&reply[1..]);
    match text.split(' ').next() {
        Some("LOADING" | "BUSY" | "MASTERDOWN") => Error::Unavailable(text),
        _ if text.starts_with("ERR max number of clients") => Error::Full(text),
        // The server repeats the arguments of a command that it does not know, and those may be a password.
        _ if text.starts_with("ERR unknown command") => Error::Refused("it lacks a command".into()),
        _ => Error::Refused(text),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_value_ends_at_the_same_byte_however_the_bytes_are_cut() {
        let all = [
            "+OK\r\n",
            "$-1\r\n",
            "$0\r\n\r\n",
            "$4\r\n\r\n\r\n\r\n",
            "*0\r\n",
            "*2\r\n*2\r\n:1\r\n_\r\n%1\r\n=5\r\ntxt:a\r\n~1\r\n,1.5\r\n",
            "|1\r\n+key\r\n#t\r\n*1\r\n(12\r\n",
        ];
        let bytes = all.concat().into_bytes();
        for size in 1..bytes.len() {
            let mut values = Values::default();
            let mut found = vec![Vec::<u8>::new()];
            for mut piece in bytes.chunks(size) {
                while !piece.is_empty() {
                    let length = values.advance(piece).ok().unwrap();
                    found.last_mut().unwrap().extend(piece.split_off(..length).unwrap());
                    found.extend(values.is_between_values().then(Vec::new));
                }
            }
            assert_eq!(found[..found.len() - 1], all.map(str::as_bytes));
        }
    }
}
