//! Only Linux has socket diagnostics.

use std::io::{self, ErrorKind};

use crate::census::Socket;

pub(crate) fn on_port(_: u16) -> io::Result<Vec<Socket>> {
    Err(io::Error::new(ErrorKind::Unsupported, "that needs Linux; forward to the program instead"))
}
