//! The names of `diagnostics.rs` on systems other than Linux, where nothing can be observed.

use std::collections::HashMap;
use std::io::{self, ErrorKind};

use super::socket_count::Socket;

pub(crate) fn churn() -> Option<String> {
    None
}

pub(crate) fn check(port: u16) -> io::Result<()> {
    sockets_on_ports(&[port], false).map(drop)
}

pub(crate) fn sockets_on_ports(_: &[u16], _: bool) -> io::Result<HashMap<u16, Vec<Socket>>> {
    Err(io::Error::new(ErrorKind::Unsupported, "that needs Linux; forward to the program instead"))
}
