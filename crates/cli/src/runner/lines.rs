//! Reads the lines of stdin, and never buffers more of a line than a limit allows.

use std::io::{self, BufRead};
use std::thread;

use tokio::sync::mpsc;

pub(super) enum Line {
    /// A complete line, without its line ending.
    Whole(Vec<u8>),
    /// The line is longer than this limit. The rest of it will be dropped.
    TooLong(usize),
}

pub(super) struct Lines {
    /// Pieces of input. A piece contains no line ending, except as its last byte.
    pieces: mpsc::Receiver<io::Result<Vec<u8>>>,
    /// Whether the rest of a line that is too long is being dropped.
    skipping: bool,
}

impl Lines {
    /// Reads on a thread of its own, because a read of stdin cannot be cancelled.
    pub(super) fn of_stdin() -> Self {
        let (sender, pieces) = mpsc::channel(1);
        let next_piece = || {
            let mut stdin = io::stdin().lock();
            let mut piece = Vec::new();
            let length = stdin.fill_buf()?.read_until(b'\n', &mut piece)?;
            stdin.consume(length);
            Ok((length > 0).then_some(piece))
        };
        thread::spawn(move || {
            while let Some(piece) = next_piece().transpose()
                && sender.blocking_send(piece).is_ok()
            {}
        });
        Self { pieces, skipping: false }
    }

    /// `limit` is asked as the input arrives, since it may change during the wait.
    pub(super) async fn next(
        &mut self,
        mut limit: impl FnMut() -> usize,
    ) -> io::Result<Option<Line>> {
        let mut line = Vec::new();
        while let Some(piece) = self.pieces.recv().await.transpose()? {
            let ends = piece.ends_with(b"\n");
            if self.skipping {
                self.skipping = !ends;
                continue;
            }
            line.extend(piece);
            let limit = limit();
            if without_ending(&line).len() > limit {
                self.skipping = !ends;
                return Ok(Some(Line::TooLong(limit)));
            } else if ends {
                break;
            }
        }
        if line.is_empty() {
            return Ok(None);
        }
        line.truncate(without_ending(&line).len());
        Ok(Some(Line::Whole(line)))
    }
}

fn without_ending(line: &[u8]) -> &[u8] {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    line.strip_suffix(b"\r").unwrap_or(line)
}
