//! The Lua scripts that a listener has seen. Redis does not replicate them, so a move loads those that its target
//! lacks.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use sha1::{Digest, Sha1};

use super::resp::{converse, encode};
use crate::database::{Blob, Error, Link, Pin, Socket};

/// Once the scripts take this many bytes, they are all forgotten to make room.
const MOST_BYTES: usize = 16 << 20;
/// What a script takes besides its text.
const OVERHEAD: usize = 128;

/// The texts of scripts, by their SHA-1. One connection of a pool often loads what the others run.
#[derive(Debug, Default)]
pub struct Scripts(Mutex<Texts>);

#[derive(Debug, Default)]
struct Texts {
    by_digest: HashMap<String, Arc<Blob>>,
    size: usize,
}

impl Scripts {
    /// Remembers a script, and returns its digest.
    pub(super) fn insert(&self, text: &[u8]) -> String {
        let digest = format!("{:x}", Sha1::digest(text));
        let mut texts = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if !texts.by_digest.contains_key(&digest) {
            if texts.size > MOST_BYTES {
                *texts = Texts::default();
            }
            texts.size += text.len() + OVERHEAD;
            texts.by_digest.insert(digest.clone(), Arc::new(text.into()));
        }
        digest
    }

    fn get(&self, digest: &str) -> Option<Arc<Blob>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).by_digest.get(digest).cloned()
    }

    /// Makes sure that the server has every script of `digests`.
    pub(super) async fn load_missing(
        &self,
        digests: &[String],
        link: &mut Link<impl Socket>,
    ) -> Result<(), Error> {
        let ask = |digest: &String| encode(&[b"SCRIPT", b"EXISTS", digest.as_bytes()]);
        let questions = Vec::from_iter(digests.iter().flat_map(ask));
        let answers = converse(link, &questions, digests.len()).await?;
        let mut loads = Vec::new();
        for (digest, _) in digests.iter().zip(answers).filter(|(_, it)| !it.ends_with(b":1\r\n")) {
            loads.push(encode(&[b"SCRIPT", b"LOAD", &self.get(digest).ok_or(Pin::Script)?]));
        }
        converse(link, &loads.concat(), loads.len()).await.map(drop)
    }
}
