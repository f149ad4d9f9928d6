//! Matching requests with their ReadyForQuery, in order to know when a session is at rest.
//!
//! A *batch* is a Query, a FunctionCall, or the messages up to a Sync. Each batch gets one ReadyForQuery, with two
//! exceptions. The server ignores a Sync while it reads the data of a COPY, and a Query that follows an error within an
//! unfinished batch.

use std::mem;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Pipeline {
    /// The batches that have been sent whole and await their ReadyForQuery.
    unanswered: u32,
    /// How many of those are a lone Sync, whose ReadyForQuery comes with no other answer before it.
    lone_syncs: u32,
    /// Whether a batch has been begun and not ended.
    is_batch_open: bool,
    /// The Syncs since the latest Execute, which the server has ignored if that began a COPY.
    syncs_since_execute: Option<u32>,
    /// Whether the server has answered anything since its latest ReadyForQuery.
    has_answered: bool,
    is_in_transaction: bool,
    is_copying_in: bool,
    /// Whether a Query has been sent within an unfinished batch, since the session was last idle.
    is_mixed: bool,
    /// The Parse messages that have had no ParseComplete, since the session was last idle.
    unconfirmed_parses: u32,
    has_parsed_unnamed: bool,
    /// Whether the server has sent an error that answers no request, which it does only as it ends the session.
    has_seen_stray_error: bool,
}

/// What a ReadyForQuery shows.
#[derive(Default)]
pub(super) struct Ready {
    /// Whether the latest Parse of the unnamed statement may have failed.
    pub(super) has_lost_unnamed: bool,
}

impl Pipeline {
    pub(super) fn is_idle(&self) -> bool {
        self.unanswered == 0 && !self.is_batch_open && !self.is_in_transaction
    }

    pub(super) fn awaits_answer(&self) -> bool {
        self.unanswered > 0
    }

    pub(super) fn has_seen_stray_error(&self) -> bool {
        self.has_seen_stray_error
    }

    /// Whether a message with the tag `next` can wait. One behind unanswered batches waits until those show whether a
    /// transaction is open. Nothing waits that the server needs in order to answer, nor the client's Terminate.
    pub(super) fn can_hold(&self, next: u8) -> bool {
        !self.is_batch_open
            && !self.is_copying_in
            && !matches!(next, b'd' | b'c' | b'f' | b'X')
            && (self.unanswered > 0 || !self.is_in_transaction)
    }

    pub(super) fn note_request(&mut self, tag: u8) {
        match tag {
            b'Q' | b'F' => {
                self.is_mixed |= mem::take(&mut self.is_batch_open);
                self.unanswered = self.unanswered.saturating_add(1);
                self.syncs_since_execute = None;
            }
            b'S' => {
                let is_lone = !mem::take(&mut self.is_batch_open);
                self.unanswered = self.unanswered.saturating_add(1);
                self.lone_syncs = self.lone_syncs.saturating_add(is_lone.into());
                self.syncs_since_execute = self.syncs_since_execute.map(|it| it.saturating_add(1));
            }
            b'c' | b'f' => self.end_copy(),
            b'd' | b'H' => {}
            _ => {
                self.is_batch_open = true;
                self.unconfirmed_parses =
                    self.unconfirmed_parses.saturating_add((tag == b'P').into());
                if tag == b'E' {
                    self.syncs_since_execute = Some(0);
                }
            }
        }
    }

    pub(super) fn note_unnamed_parse(&mut self) {
        self.has_parsed_unnamed = true;
    }

    /// The batch of a COPY that an Execute has begun is open again, unless an error has ended it already.
    fn end_copy(&mut self) {
        self.is_copying_in = false;
        if let Some(ignored @ 1..) = self.syncs_since_execute.take()
            && self.unanswered >= ignored
        {
            self.unanswered -= ignored;
            self.lone_syncs = self.lone_syncs.saturating_sub(ignored - 1);
            self.is_batch_open = true;
        }
    }

    /// Takes in any message but a ReadyForQuery or a ParameterStatus. Returns whether the session can still be
    /// followed.
    pub(super) fn note_response(&mut self, tag: u8) -> bool {
        match tag {
            b'N' | b'A' => return true,
            b'1' => self.unconfirmed_parses = self.unconfirmed_parses.saturating_sub(1),
            b'G' => self.is_copying_in = true,
            b'E' => self.has_seen_stray_error |= self.is_idle(),
            _ => {}
        }
        self.has_answered = true;
        !(tag == b'W' || tag == b'E' && self.is_mixed)
    }

    pub(super) fn note_ready(&mut self, status: u8) -> Ready {
        self.is_in_transaction = status != b'I';
        self.is_copying_in = false;
        // A COPY that fails before it reads anything leaves its first Sync to be answered after all. That makes one
        // ReadyForQuery too many, which must not be taken for the answer to a later batch.
        if !mem::take(&mut self.has_answered) {
            let Some(left) = self.lone_syncs.checked_sub(1) else { return Ready::default() };
            self.lone_syncs = left;
        }
        self.unanswered = self.unanswered.saturating_sub(1);
        self.lone_syncs = self.lone_syncs.min(self.unanswered);
        if self.unanswered > 0 || self.is_batch_open {
            return Ready::default();
        }
        self.is_mixed = false;
        let has_failed_parse = mem::take(&mut self.unconfirmed_parses) > 0;
        Ready { has_lost_unnamed: mem::take(&mut self.has_parsed_unnamed) && has_failed_parse }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays `script`, whose words are in turn the tags of requests and of responses. A `Z` says "idle", and a `z` "in
    /// a transaction". Returns whether the session is idle after each word of responses.
    fn idle_after(script: &str) -> Vec<bool> {
        let mut pipeline = Pipeline::default();
        let words = Vec::from_iter(script.split(' '));
        let play = |pair: &[&str]| {
            pair[0].bytes().for_each(|tag| pipeline.note_request(tag));
            for tag in pair[1].bytes() {
                match tag {
                    b'Z' => drop(pipeline.note_ready(b'I')),
                    b'z' => drop(pipeline.note_ready(b'T')),
                    _ => assert!(pipeline.note_response(tag)),
                }
            }
            pipeline.is_idle()
        };
        words.chunks(2).map(play).collect()
    }

    #[test]
    fn a_session_rests_once_every_batch_is_answered_outside_a_transaction() {
        assert_eq!(idle_after("QQ CZ  CZ"), [false, true]);
        assert_eq!(idle_after("Q Cz Q CZ"), [false, true]);
        assert_eq!(idle_after("PDH 1tT BES 2CZ S Z"), [false, true, true]);
    }

    #[test]
    fn the_sync_that_a_copy_swallows_is_not_waited_for() {
        assert_eq!(idle_after("PBES 12G ddcS CZ"), [false, true]);
        assert_eq!(idle_after("PBES 12G dd E cS Z"), [false, false, true]);
        assert_eq!(idle_after("Q G dc CG dc CZ"), [false, false, true]);
    }

    #[test]
    fn a_copy_that_fails_at_once_has_both_its_syncs_answered() {
        assert_eq!(idle_after("PBES 12GEZ cS Z"), [true, true]);
        assert_eq!(idle_after("PBES 12G cS EZ Q Z  CZ"), [false, true, false, true]);
    }
}
