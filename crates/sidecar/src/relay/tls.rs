//! TLS on one socket of a stream, which never blocks.
//!
//! Only the closing alert is an end of input. A connection that ends without one may have been cut by
//! anyone on the path, and is a failure.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;

use mio::net::TcpStream;
use zklb_net::tls::RevocationFlag;
use zklb_net::tls::rustls::Connection;

use crate::relay::end::unless_blocked;

pub(crate) struct Tls {
    connection: Connection,
    pub(crate) standing: RevocationFlag,
    /// Set while the socket's output is to end once all is sent.
    is_ending: bool,
}

impl Tls {
    pub(crate) fn new(connection: Connection, standing: RevocationFlag) -> Self {
        Self { connection, standing, is_ending: false }
    }

    /// Fills `buffer` as far as it can. A failure comes after the bytes before it, and then comes again.
    pub(crate) fn read(
        &mut self,
        socket: &TcpStream,
        buffer: &mut [u8],
        readable: &mut bool,
    ) -> Result<Option<usize>, ErrorKind> {
        let mut filled = 0;
        while filled < buffer.len() {
            match unless_blocked(self.decrypt(socket, &mut buffer[filled..]), readable) {
                Ok(Some(read @ 1..)) => filled += read,
                outcome if filled == 0 => return outcome,
                _ => break,
            }
        }
        Ok(Some(filled))
    }

    fn decrypt(&mut self, mut socket: &TcpStream, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let processed = self.connection.process_new_packets();
            match self.connection.reader().read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                read => return read,
            }
            processed.map_err(|_| ErrorKind::InvalidData)?;
            self.connection.read_tls(&mut socket)?;
        }
    }

    /// Takes nothing while earlier bytes wait, so it holds one write's worth at most.
    pub(crate) fn write(
        &mut self,
        socket: &TcpStream,
        bytes: &[u8],
        writable: &mut bool,
    ) -> Result<usize, ErrorKind> {
        self.flush(socket, writable)?;
        if !self.is_flushed() {
            return Ok(0);
        }
        let taken = self.connection.writer().write(bytes).map_err(|error| error.kind())?;
        self.flush(socket, writable).map(|()| taken)
    }

    /// Takes effect with the flushes that follow.
    pub(crate) fn end_output(&mut self) {
        self.connection.send_close_notify();
        self.is_ending = true;
    }

    pub(crate) fn flush(
        &mut self,
        mut socket: &TcpStream,
        writable: &mut bool,
    ) -> Result<(), ErrorKind> {
        while !self.is_flushed() {
            if unless_blocked(self.connection.write_tls(&mut socket), writable)?.is_none() {
                return Ok(());
            }
        }
        if std::mem::take(&mut self.is_ending) {
            let _ = socket.shutdown(Shutdown::Write);
        }
        Ok(())
    }

    pub(crate) fn is_flushed(&self) -> bool {
        !self.connection.wants_write()
    }
}
