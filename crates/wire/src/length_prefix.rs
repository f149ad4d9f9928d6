//! Fields that follow a two-byte length. Anything longer than that can express is cut short.

use bytes::{BufMut, BytesMut};

pub(crate) fn put_text(text: &str, dst: &mut BytesMut) {
    put_bytes(&text.as_bytes()[..text.floor_char_boundary(u16::MAX.into())], dst);
}

pub(crate) fn put_bytes(bytes: &[u8], dst: &mut BytesMut) {
    let length = u16::try_from(bytes.len()).unwrap_or(u16::MAX);
    dst.put_u16(length);
    dst.put_slice(&bytes[..length.into()]);
}
