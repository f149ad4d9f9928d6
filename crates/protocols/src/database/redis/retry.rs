//! Deciding whether refused commands can be sent to another server.
//!
//! The replies are withheld from the first refusal on. The commands can go elsewhere only if none of them has had any
//! effect, since that would then be repeated, or be ahead of the refused write.

use super::commands::Kind;
use super::journal::Journal;
use super::resp::Values;
use crate::database::Blob;

/// The most that is kept from a client.
const MOST_WITHHELD: usize = 4 << 20;
const READ_ONLY: &[u8] = b"-READONLY ";
const ABORTED: &[u8] = b"-EXECABORT ";
const ABORTED_AS_READ_ONLY: &[u8] = b"-EXECABORT Transaction discarded because of: READONLY ";
const UNBLOCKED_BY_DEMOTION: &[u8] = b"-UNBLOCKED force unblock from blocking operation";

#[derive(Clone, Debug)]
pub(super) struct Retry {
    pub(super) withheld: Blob,
    /// Where in those bytes the current reply begins.
    reply_start: usize,
    /// How many whole replies have been withheld.
    replies: usize,
    /// Whether the server only queues the next command.
    is_in_multi: bool,
}

#[derive(PartialEq, Eq)]
pub(super) enum Verdict {
    Withhold,
    GiveUp,
}

impl Retry {
    pub(super) fn new(is_in_multi: bool) -> Self {
        Self { withheld: Blob::default(), reply_start: 0, replies: 0, is_in_multi }
    }

    /// Whether every command of `journal` has been answered, and has had no effect.
    pub(super) fn covers(&self, journal: &Journal) -> bool {
        self.replies > 0 && self.replies == journal.len()
    }

    pub(super) fn replies_begun(&self) -> u64 {
        self.replies as u64 + u64::from(self.reply_start < self.withheld.len())
    }

    /// Withholds the next piece of a reply from the start of `bytes`.
    pub(super) fn read(
        &mut self,
        values: &mut Values,
        bytes: &mut &[u8],
        journal: &Journal,
    ) -> Verdict {
        let length = values.advance(bytes);
        let piece = bytes.split_off(..*length.as_ref().unwrap_or(&bytes.len()));
        self.withheld.extend_from_slice(piece.unwrap_or_default());
        if length.is_err() || self.withheld.len() > MOST_WITHHELD {
            return Verdict::GiveUp;
        }
        if !values.is_between_values() {
            return Verdict::Withhold;
        }
        match journal.kind_if_whole(self.replies) {
            Some(kind) if self.has_had_no_effect(kind) => {
                self.is_in_multi = match kind {
                    Kind::Multi => self.is_in_multi || self.reply().starts_with(b"+"),
                    Kind::Exec | Kind::Discard => false,
                    _ => self.is_in_multi,
                };
                self.replies += 1;
                self.reply_start = self.withheld.len();
                Verdict::Withhold
            }
            _ => Verdict::GiveUp,
        }
    }

    fn reply(&self) -> &[u8] {
        &self.withheld[self.reply_start..]
    }

    /// A script that is refused a write may have published something before, so it counts only if it was merely queued.
    fn has_had_no_effect(&self, kind: Kind) -> bool {
        let reply = self.reply();
        let is_refusal = match kind {
            Kind::Exec => reply.starts_with(ABORTED_AS_READ_ONLY),
            Kind::BlockingPop if reply.starts_with(UNBLOCKED_BY_DEMOTION) => true,
            Kind::Write | Kind::BlockingPop => reply.starts_with(READ_ONLY),
            _ => self.is_in_multi && reply.starts_with(READ_ONLY),
        };
        let is_harmless = match kind {
            Kind::Exec => reply.starts_with(ABORTED),
            Kind::Read | Kind::Ping | Kind::Setting | Kind::Multi | Kind::Discard => true,
            Kind::Reset => false,
            _ => self.is_in_multi && reply == b"+QUEUED\r\n",
        };
        is_refusal || is_harmless && self.replies > 0
    }
}
