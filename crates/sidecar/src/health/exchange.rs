//! A check that sends some bytes, and looks for others in the answer.

use bytes::BufMut;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};

use super::error::ProbeError;
use super::mismatch;

const MAX_ANSWER: usize = 16 * 1024;

/// Returns `None` if nothing at all has come by the `deadline`.
pub(super) async fn check(
    mut stream: TcpStream,
    send: &[u8],
    expect: &[u8],
    deadline: Instant,
) -> Option<Result<(), ProbeError>> {
    let mut answer = Vec::new();
    let exchange = async {
        stream.write_all(send).await?;
        while !contains(&answer, expect) {
            let room = MAX_ANSWER - answer.len();
            answer.reserve(room);
            if stream.read_buf(&mut (&mut answer).limit(room)).await? == 0 {
                return Err(ProbeError::HungUp);
            }
        }
        Ok(())
    };
    match timeout_at(deadline, exchange).await.ok() {
        None | Some(Err(_)) if !answer.is_empty() => {
            let summary = mismatch::summarise(&answer);
            let detail = mismatch::describe(&answer, send, expect);
            Some(Err(ProbeError::Mismatch { summary, detail }))
        }
        outcome => outcome,
    }
}

/// Whether `answer` contains `expected`. If nothing is expected, any answer of at least one byte does.
fn contains(answer: &[u8], expected: &[u8]) -> bool {
    answer.windows(expected.len().max(1)).any(|window| window.starts_with(expected))
}
