//! The parser for `--check-send` and `--check-expect`, which take the backslash escapes of C and of HAProxy's checks.

use anyhow::{Context, bail};
use zklb_server::Bytes;

pub(super) fn unescape(text: &str) -> anyhow::Result<Bytes> {
    let mut typed = text.bytes();
    let mut bytes = Vec::new();
    while let Some(byte) = typed.next() {
        bytes.push(match (byte, (byte == b'\\').then(|| typed.next())) {
            (plain, None) => plain,
            (_, Some(Some(b'r'))) => b'\r',
            (_, Some(Some(b'n'))) => b'\n',
            (_, Some(Some(b't'))) => b'\t',
            (_, Some(Some(b'0'))) => 0,
            (_, Some(Some(literal @ (b'\\' | b' ' | b'"' | b'\'')))) => literal,
            (_, Some(Some(b'x'))) => {
                let mut digit = || char::from(typed.next()?).to_digit(16);
                let (high, low) =
                    digit().zip(digit()).context(r"\x needs two hexadecimal digits")?;
                (high * 16 + low) as u8
            }
            _ => bail!(r"the escapes are \r, \n, \t, \0, \xNN and \\"),
        });
    }
    Ok(bytes.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_the_bytes_themselves_are_both_read() {
        for typed in [r"é\ PING\r\n\0\\", "é PING\r\n\\x00\\x5C"] {
            assert_eq!(unescape(typed).unwrap(), "é PING\r\n\0\\");
        }
        for typed in [r"\", r"\q", r"\x1", r"\xé"] {
            assert!(unescape(typed).is_err(), "{typed}");
        }
    }
}
