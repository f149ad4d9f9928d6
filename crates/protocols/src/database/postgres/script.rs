//! Running zklb's own statements within a client's session, so that they leave no trace in it.
//!
//! They use the extended protocol with a named statement, because a Query or an unnamed Parse would destroy the
//! client's unnamed statement. The extended protocol also refuses a text of several statements.

use bytes::Bytes;
use xxhash_rust::xxh3::Xxh3Default;

use super::message::{Message, ServerError, put, values};
use crate::database::{Error, Link, Pin, Socket};

pub(super) const OWN_STATEMENT: &[u8] = b"zklb_own_statement\0";
/// The most that is kept of a script's results.
const LARGEST_RESULT: usize = 16 << 20;

/// Statements that run in one round trip and one transaction.
pub(super) struct Script(Vec<u8>);

/// The columns of one row, in text. A null is empty.
pub(super) type Row = Vec<Bytes>;

/// All that a script has been answered.
#[derive(Default)]
pub(super) struct Answers {
    /// The rows of each query that has run.
    results: std::collections::VecDeque<Vec<Row>>,
    /// The texts of the notices.
    pub(super) notices: Vec<String>,
    /// A hash of the parameter types and the result types of the statements that were described.
    pub(super) descriptions: u64,
}

impl Script {
    pub(super) fn new() -> Self {
        let mut script = Self(Vec::new());
        script.close();
        script
    }

    pub(super) fn query(&mut self, sql: impl AsRef<[u8]>, parameters: &[&[u8]]) {
        put(&mut self.0, b'P', &[OWN_STATEMENT, sql.as_ref(), b"\0\0\0"]);
        let mut bound = Vec::from((parameters.len() as u16).to_be_bytes());
        for value in parameters {
            bound.extend((value.len() as u32).to_be_bytes());
            bound.extend(*value);
        }
        put(&mut self.0, b'B', &[b"\0", OWN_STATEMENT, b"\0\0", &bound, b"\0\0"]);
        put(&mut self.0, b'E', &[b"\0\0\0\0\0"]);
        self.close();
    }

    /// Adds a Parse with this body.
    pub(super) fn parse(&mut self, body: &[u8]) {
        put(&mut self.0, b'P', &[body]);
    }

    pub(super) fn describe(&mut self, statement: &[u8]) {
        put(&mut self.0, b'D', &[b"S", statement, b"\0"]);
    }

    fn close(&mut self) {
        put(&mut self.0, b'C', &[b"S", OWN_STATEMENT]);
    }

    /// Runs the script. Messages that the server has sent of its own accord are appended to `unsolicited`.
    pub(super) async fn run(
        mut self,
        link: &mut Link<impl Socket>,
        unsolicited: &mut Vec<u8>,
    ) -> Result<Answers, Error> {
        // An error skips the rest of its batch, so a second batch closes the statement in any case.
        put(&mut self.0, b'S', &[]);
        self.close();
        put(&mut self.0, b'S', &[]);
        link.send_while_reading(&self.0, LARGEST_RESULT).await?;

        let mut answers = Answers::default();
        let mut descriptions = Xxh3Default::new();
        let mut rows = Vec::new();
        let mut failure = None;
        let mut size = 0;
        let mut has_begun = false;
        let mut batches = 0;
        while batches < 2 {
            let message = Message::read(link, LARGEST_RESULT).await?;
            size += message.0.len();
            match message.tag() {
                b'3' => has_begun = true,
                b'E' => failure = failure.or(Some(ServerError::parse(message.body()).into())),
                _ if size > LARGEST_RESULT && message.tag() != b'Z' => {
                    failure = Some(Pin::TooLarge.into());
                }
                b'A' | b'S' => unsolicited.extend(message.0),
                _ if !has_begun => unsolicited.extend(message.0),
                b'Z' => batches += 1,
                b'D' => {
                    rows.push(values(message.body()).map(|it| message.0.slice_ref(it)).collect())
                }
                b'C' | b'I' => answers.results.push_back(std::mem::take(&mut rows)),
                b't' | b'T' | b'n' => descriptions.update(&message.0),
                b'N' => answers.notices.push(ServerError::parse(message.body()).text),
                _ => {}
            }
        }
        answers.descriptions = descriptions.digest();
        failure.map_or(Ok(answers), Err)
    }
}

impl Answers {
    /// The rows of the next query, each of which must have `N` columns.
    pub(super) fn rows<const N: usize>(&mut self) -> Result<Vec<[Bytes; N]>, Error> {
        let rows = self.results.pop_front().ok_or_else(unexpected)?;
        rows.into_iter().map(|row| row.try_into().map_err(|_| unexpected())).collect()
    }

    /// The only row of the next query.
    pub(super) fn row<const N: usize>(&mut self) -> Result<[Bytes; N], Error> {
        self.rows()?.pop().ok_or_else(unexpected)
    }
}

pub(super) fn unexpected() -> Error {
    Error::Refused("its answer is not that of PostgreSQL 12 or later".into())
}
