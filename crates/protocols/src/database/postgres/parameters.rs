//! The settings whose values a server reports to its client by ParameterStatus.

use serde::{Deserialize, Serialize};

use super::message::{pairs, put};
use crate::database::Blob;
use crate::database::interned::Interned;

/// A server reports about 15 short values. More than this are not kept.
const LARGEST: usize = 64 * 1024;

/// Each name and each value, with a zero after it.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(super) struct Parameters(Interned);

impl Parameters {
    pub(super) fn get(&self, name: &[u8]) -> Option<&[u8]> {
        pairs(&self.0).find(|(known, _)| *known == name).map(|(_, value)| value)
    }

    /// Takes in the body of a ParameterStatus. Returns its name if the value is new.
    pub(super) fn update<'a>(&mut self, body: &'a [u8]) -> Option<&'a [u8]> {
        let (name, value) = pairs(body).next()?;
        if self.get(name) == Some(value) {
            return None;
        }
        let others = pairs(&self.0).filter(|(known, _)| *known != name);
        let all =
            others.chain([(name, value)]).flat_map(|(name, value)| [name, b"\0", value, b"\0"]);
        let packed = Vec::from_iter(all).concat();
        if packed.len() <= LARGEST {
            self.0 = Blob(packed).into();
        }
        Some(name)
    }

    /// Appends a ParameterStatus for each value that a client which knows `known` has not been told.
    pub(super) fn announce_changes(&self, known: &Self, output: &mut Vec<u8>) {
        for (name, value) in pairs(&self.0).filter(|(name, value)| known.get(name) != Some(value)) {
            put(output, b'S', &[name, b"\0", value, b"\0"]);
        }
    }
}
