//! Only Linux splices. Elsewhere there is no pipe to borrow, and so bulk is copied too.

use std::io;

use tokio::net::TcpStream;

pub(crate) enum Pipe {}

impl Pipe {
    pub(crate) fn borrow() -> Option<Self> {
        None
    }

    pub(crate) fn is_empty(&self) -> bool {
        match *self {}
    }

    pub(crate) fn fill(&mut self, _: &TcpStream) -> io::Result<usize> {
        match *self {}
    }

    pub(crate) fn drain(&mut self, _: &TcpStream) -> io::Result<()> {
        match *self {}
    }
}
