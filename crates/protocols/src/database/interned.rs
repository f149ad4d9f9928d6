//! Bytes of which all sessions share one copy. The connections of a pool have the same settings and statements.

use std::collections::HashSet;
use std::ops::Deref;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use serde::{Deserialize, Serialize};

use super::Blob;

/// The table is swept of unused values once it takes this many bytes, and then whenever it has doubled.
const FIRST_SWEEP: usize = 64 * 1024;
/// What a value takes in the table besides its bytes.
const OVERHEAD: usize = 64;

static TABLE: LazyLock<Mutex<Table>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct Table {
    values: HashSet<Arc<Blob>>,
    size: usize,
    size_after_sweep: usize,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(from = "Blob", into = "Blob")]
pub(super) struct Interned(Arc<Blob>);

impl From<Blob> for Interned {
    fn from(mut bytes: Blob) -> Self {
        let mut table = TABLE.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = table.values.get(&bytes) {
            return Self(known.clone());
        }
        if table.size > FIRST_SWEEP.max(2 * table.size_after_sweep) {
            table.values.retain(|value| Arc::strong_count(value) > 1);
            table.size = table.values.iter().map(|value| value.len() + OVERHEAD).sum();
            table.size_after_sweep = table.size;
        }
        bytes.shrink_to_fit();
        table.size += bytes.len() + OVERHEAD;
        let value = Arc::new(bytes);
        table.values.insert(value.clone());
        Self(value)
    }
}

impl From<&[u8]> for Interned {
    fn from(bytes: &[u8]) -> Self {
        Blob::from(bytes).into()
    }
}

impl From<Interned> for Blob {
    fn from(value: Interned) -> Self {
        Self::clone(&value.0)
    }
}

impl Default for Interned {
    fn default() -> Self {
        Blob::default().into()
    }
}

impl Deref for Interned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}
