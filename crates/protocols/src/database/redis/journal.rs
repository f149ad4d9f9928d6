//! The commands that have been sent and not yet answered, in bounded memory.

use std::collections::VecDeque;
use std::mem;

use serde::{Deserialize, Serialize};

use super::commands::Kind;
use crate::database::Blob;

/// Of a longer command only the start is ever kept.
pub(super) const LONGEST_COMMAND: usize = 1 << 20;
/// Beyond this many bytes, no more commands are kept for the sake of a retry.
const MOST_FOR_RETRY: usize = 4 << 20;
/// Beyond this many bytes or entries, the connection cannot be followed.
const MOST_BYTES: usize = 16 << 20;
const MOST_ENTRIES: usize = 1 << 18;
/// Up to this many entries are kept for the sake of a retry.
const MOST_ENTRIES_FOR_RETRY: usize = 1 << 16;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Journal {
    entries: VecDeque<Entry>,
    /// The commands that are kept, one after another.
    bytes: Blob,
    /// How many of those bytes belong to commands that have been answered.
    answered: usize,
}

/// One command that is kept, or a run of stateless ones that are not.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
struct Entry {
    kind: Kind,
    length: u32,
    count: u64,
}

/// An unanswered command.
#[derive(Clone, Copy)]
pub(super) struct Command<'a> {
    pub(super) kind: Kind,
    /// Empty if it has not been kept.
    pub(super) bytes: &'a [u8],
}

impl Command<'_> {
    pub(super) fn is_whole(&self) -> bool {
        (1..LONGEST_COMMAND).contains(&self.bytes.len())
    }
}

impl Journal {
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    /// Adds a command, and returns whether there was room for it. A stateless one is kept only if it `may_be_retried`.
    pub(super) fn push(&mut self, kind: Kind, bytes: &[u8], may_be_retried: bool) -> bool {
        let has_room = self.bytes.len() - self.answered < MOST_FOR_RETRY
            && self.entries.len() < MOST_ENTRIES_FOR_RETRY
            && bytes.len() < LONGEST_COMMAND;
        let kept = if !kind.is_stateless() || may_be_retried && has_room { bytes } else { &[] };
        match self.entries.back_mut() {
            Some(last) if kept.is_empty() && last.length == 0 => {
                last.kind = if last.kind == kind { kind } else { Kind::Other };
                last.count += 1;
            }
            _ => self.entries.push_back(Entry { kind, length: kept.len() as u32, count: 1 }),
        }
        self.bytes.extend_from_slice(kept);
        self.bytes.len() - self.answered <= MOST_BYTES && self.entries.len() <= MOST_ENTRIES
    }

    pub(super) fn front(&self) -> Option<Command<'_>> {
        self.commands().next()
    }

    /// The commands in their order. A run that has not been kept is one of them.
    pub(super) fn commands(&self) -> impl Iterator<Item = Command<'_>> {
        let mut rest = self.bytes.get(self.answered..).unwrap_or_default();
        self.entries.iter().map_while(move |it| {
            Some(Command { kind: it.kind, bytes: rest.split_off(..it.length as usize)? })
        })
    }

    /// The kind of the command at `index`, if that has been kept whole.
    pub(super) fn kind_if_whole(&self, index: usize) -> Option<Kind> {
        let Entry { kind, length, .. } = *self.entries.get(index)?;
        (1..LONGEST_COMMAND).contains(&(length as usize)).then_some(kind)
    }

    pub(super) fn pop(&mut self) {
        let Some(first) = self.entries.front_mut() else { return };
        first.count = first.count.saturating_sub(1);
        if first.count > 0 {
            return;
        }
        self.answered += first.length as usize;
        self.entries.pop_front();
        if self.answered > self.bytes.len() / 2 {
            let answered = mem::take(&mut self.answered).min(self.bytes.len());
            self.bytes.drain(..answered);
        }
        if self.bytes.capacity() > MOST_FOR_RETRY / 16 {
            self.shrink();
        }
    }

    /// Gives back the memory that commands have taken, once they are all answered.
    pub(super) fn shrink(&mut self) {
        if self.is_empty() {
            *self = Self::default();
        }
    }

    /// Empties it, and returns the commands that were kept.
    pub(super) fn take_all(&mut self) -> Vec<u8> {
        let Self { bytes, answered, .. } = mem::take(self);
        bytes.get(answered..).unwrap_or_default().into()
    }
}
