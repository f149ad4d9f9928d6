//! A connection on which zklb itself talks to a database's server or client.

use std::io::{self, ErrorKind};

use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// Whatever carries the bytes of a [`Link`].
pub trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Socket for T {}

/// A socket, and what has been read from it and not yet used. Its owner bounds the time of each conversation.
#[derive(Debug)]
pub struct Link<S> {
    /// The socket.
    pub socket: S,
    pub(super) input: BytesMut,
}

impl<S: Socket> Link<S> {
    /// A link from which nothing has been read.
    pub fn new(socket: S) -> Self {
        Self { socket, input: BytesMut::new() }
    }

    /// Sends all of `bytes`.
    pub async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.socket.write_all(bytes).await?;
        self.socket.flush().await
    }

    /// Sends requests whose answers may begin before the last has been sent. A server that cannot write stops reading,
    /// so up to `most` bytes are read meanwhile.
    pub(super) async fn send_while_reading(&mut self, bytes: &[u8], most: usize) -> io::Result<()> {
        let (mut reader, mut writer) = tokio::io::split(&mut self.socket);
        let read = async {
            while self.input.len() < most && reader.read_buf(&mut self.input).await? > 0 {}
            std::future::pending().await
        };
        let write = async {
            writer.write_all(bytes).await?;
            writer.flush().await
        };
        tokio::select! {
            biased;
            written = write => written,
            failed = read => failed,
        }
    }

    /// Takes what has been read and not used.
    pub fn take_unread(&mut self) -> Bytes {
        std::mem::take(&mut self.input).freeze()
    }

    /// Waits until at least `length` unused bytes have been read.
    pub(super) async fn fill(&mut self, length: usize) -> io::Result<()> {
        while self.input.len() < length {
            self.input.reserve(4096);
            if self.socket.read_buf(&mut self.input).await? == 0 {
                return Err(io::Error::new(ErrorKind::UnexpectedEof, "it has hung up"));
            }
        }
        Ok(())
    }

    pub(super) async fn take(&mut self, length: usize) -> io::Result<Bytes> {
        self.fill(length).await?;
        Ok(self.input.split_to(length).freeze())
    }
}
