//! One direction of a stream: a writer, and a reader that knows which bytes must come.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use rustix::net::sockopt::set_socket_send_buffer_size;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

/// The length after which the pattern repeats. It is prime, so that no buffer which is lost or repeated lines up with
/// it.
const PERIOD: usize = 1_000_003;
/// The size of a bulk write, which is large enough for a relay to splice.
const BLOCK: usize = 64 * 1024;
const SMALL: usize = 100;
const PAUSE: Duration = Duration::from_millis(50);
/// A writer that gets nowhere for this long has filled every buffer on the way.
const BLOCKED_AFTER: Duration = Duration::from_millis(300);

/// What goes on in one direction of a stream, until the traffic finishes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// A few bytes at the start, and no more.
    Idle,
    /// A few bytes every 50 ms.
    Trickle,
    /// 64 KiB every 50 ms.
    Bulk,
    /// The writer floods a slow reader, so the relay always holds bytes, and ever new ones.
    Backlogged,
    /// The writer has filled every buffer, and the reader takes nothing.
    Stalled,
    /// The writer has ended its output, and the reader has seen that.
    Closed,
}

/// `length` bytes, up to a block, from `offset` of an endless sequence.
pub(super) fn pattern(offset: usize, length: usize) -> &'static [u8] {
    static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut period = vec![0; PERIOD];
        fastrand::Rng::with_seed(1).fill(&mut period);
        [&period[..], &period[..BLOCK]].concat()
    });
    &BYTES[offset % PERIOD..][..length]
}

pub(super) struct Direction {
    name: String,
    pace: Pace,
    writer: Writer,
    reader: Reader,
}

struct Writer {
    socket: OwnedWriteHalf,
    offset: usize,
}

struct Reader {
    socket: OwnedReadHalf,
    offset: Arc<AtomicUsize>,
    buffer: Vec<u8>,
}

impl Direction {
    pub(super) fn new(name: String, pace: Pace, from: OwnedWriteHalf, to: OwnedReadHalf) -> Self {
        // Each starts elsewhere in the sequence, so that the bytes of another stream are wrong ones.
        let offset = fastrand::usize(..PERIOD);
        let is_heavy = matches!(pace, Pace::Bulk | Pace::Backlogged | Pace::Stalled);
        let buffer = vec![0; if is_heavy { BLOCK } else { SMALL }];
        // A small send buffer keeps the kernel from absorbing megabytes of a flood.
        set_socket_send_buffer_size(from.as_ref(), 2 * BLOCK).unwrap();
        let reader = Reader { socket: to, offset: Arc::new(offset.into()), buffer };
        Self { name, pace, writer: Writer { socket: from, offset }, reader }
    }

    /// A counter that rises as bytes arrive, for the paces at which they must keep arriving.
    pub(super) fn progress(&self) -> Option<Arc<AtomicUsize>> {
        matches!(self.pace, Pace::Trickle | Pace::Bulk).then(|| self.reader.offset.clone())
    }

    /// Brings it into the state that its pace describes.
    pub(super) async fn begin(&mut self) {
        let Self { pace, writer, reader, .. } = self;
        writer.write(SMALL).await.unwrap();
        while reader.offset.load(Relaxed) < writer.offset {
            assert!(reader.read().await.unwrap());
        }
        match pace {
            Pace::Closed => {
                writer.socket.shutdown().await.unwrap();
                assert!(!reader.read().await.unwrap());
            }
            Pace::Backlogged | Pace::Stalled => {
                while let Ok(written) = timeout(BLOCKED_AFTER, writer.write(BLOCK)).await {
                    written.unwrap();
                }
            }
            Pace::Idle | Pace::Trickle | Pace::Bulk => {}
        }
    }

    /// Keeps its pace until `finishing`, and then passes some last bytes and the end.
    pub(super) async fn run(self, finishing: CancellationToken) -> Result<(), String> {
        let Self { name, pace, mut writer, mut reader } = self;
        if pace == Pace::Closed {
            return Ok(());
        }
        let write = async {
            finishing.run_until_cancelled(writer.keep(pace)).await.transpose()?;
            writer.write(SMALL).await?;
            writer.socket.shutdown().await
        };
        let read = async {
            if pace == Pace::Stalled {
                finishing.cancelled().await;
            }
            while reader.read().await? {
                if pace == Pace::Backlogged {
                    finishing.run_until_cancelled(sleep(PAUSE / 2)).await;
                }
            }
            if finishing.is_cancelled() { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
        };
        tokio::try_join!(write, read).map_err(|error: io::Error| format!("{name}: {error}"))?;
        match writer.offset.abs_diff(reader.offset.load(Relaxed)) {
            0 => Ok(()),
            missing => Err(format!("{name}: its length is wrong by {missing} bytes")),
        }
    }
}

impl Writer {
    /// Writes up to `length` bytes. Cancelling this writes none.
    async fn write(&mut self, length: usize) -> io::Result<()> {
        self.offset += self.socket.write(pattern(self.offset, length)).await?;
        Ok(())
    }

    async fn keep(&mut self, pace: Pace) -> io::Result<()> {
        loop {
            match pace {
                Pace::Idle | Pace::Closed => std::future::pending().await,
                Pace::Backlogged | Pace::Stalled => self.write(BLOCK).await?,
                Pace::Trickle | Pace::Bulk => {
                    self.write(if pace == Pace::Bulk { BLOCK } else { SMALL }).await?;
                    sleep(PAUSE).await;
                }
            }
        }
    }
}

impl Reader {
    /// Reads and checks some bytes. Returns false at the end.
    async fn read(&mut self) -> io::Result<bool> {
        let length = self.socket.read(&mut self.buffer).await?;
        if self.buffer[..length] != *pattern(self.offset.fetch_add(length, Relaxed), length) {
            return Err(io::Error::other("wrong bytes have come"));
        }
        Ok(length > 0)
    }
}
