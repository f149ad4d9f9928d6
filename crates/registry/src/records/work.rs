//! What is published of work: a server's figure, an observer's request to shed some, and what a listener has measured.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use zklb_balance::Trim;
use zklb_protocols::{Rates, WorkUnit};

const MILLION: f64 = 1e6;

/// A number that is never negative, in millionths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Millionths(u64);

impl From<f64> for Millionths {
    fn from(number: f64) -> Self {
        Self((number * MILLION).round() as u64)
    }
}

impl From<Millionths> for f64 {
    fn from(Millionths(number): Millionths) -> Self {
        number as f64 / MILLION
    }
}

/// The work of a server that is balanced by it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct WorkFigure {
    /// What `rate` counts.
    pub unit: WorkUnit,
    /// The average over about 10 s. `None` while it is unknown, or while most requests fail.
    pub rate: Option<Millionths>,
    /// How many connections clients are to add to its count, so that the count stands for its work.
    #[serde(default)]
    pub surplus: i32,
}

/// A [`Trim`] in an observer's request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct ShedWork {
    part: Millionths,
    largest: Millionths,
    least_age_ms: u64,
    /// The work that all listeners together have measured on the server.
    pub of: Millionths,
}

impl ShedWork {
    /// Asks for `trim` on a server whose work, as listeners measure it, is `of`.
    pub fn new(Trim { part, largest, least_age }: Trim, of: f64) -> Self {
        let least_age_ms = least_age.as_millis() as u64;
        Self { part: part.into(), largest: largest.into(), least_age_ms, of: of.into() }
    }

    /// What is asked for.
    pub fn trim(self) -> Trim {
        let least_age = Duration::from_millis(self.least_age_ms);
        Trim { part: self.part.into(), largest: self.largest.into(), least_age }
    }
}

/// The work that one listener's connections give one server, leaving out those that have been asked to leave.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct MeasuredWork {
    /// The name of the server's znode.
    pub server: String,
    /// What `rates` count.
    pub unit: WorkUnit,
    /// How many connections have been measured.
    pub connections: u32,
    /// Their work.
    #[serde(flatten)]
    pub rates: Rates,
}
