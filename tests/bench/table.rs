//! Samples from interleaved rounds, shown as medians, ranges and ratios.

use std::fmt;
use std::time::Instant;

use serde_json::{Value, json};

struct Row {
    measure: String,
    contender: String,
    samples: Vec<f64>,
}

pub struct Table {
    title: String,
    /// The rows of one measure are next to each other.
    rows: Vec<Row>,
}

impl Table {
    pub fn new(title: impl Into<String>) -> Self {
        Self { title: title.into(), rows: Vec::new() }
    }

    /// The first contender of a measure is compared with the rest.
    pub fn add(&mut self, measure: &str, contender: &str, sample: f64) {
        let is_it = |row: &&mut Row| row.measure == measure && row.contender == contender;
        if let Some(row) = self.rows.iter_mut().find(is_it) {
            return row.samples.push(sample);
        }
        let last = self.rows.iter().rposition(|row| row.measure == measure);
        let row =
            Row { measure: measure.into(), contender: contender.into(), samples: vec![sample] };
        self.rows.insert(last.map_or(self.rows.len(), |last| last + 1), row);
    }

    /// Each row, with its least, median and most, and the first contender's median over its own.
    fn figures(&self) -> impl Iterator<Item = (&Row, [f64; 3], Option<f64>)> {
        self.rows.chunk_by(|a, b| a.measure == b.measure).flat_map(|rows| {
            let first = quantile(&rows[0].samples, 0.5);
            rows.iter().enumerate().map(move |(index, row)| {
                let spread = [0.0, 0.5, 1.0].map(|share| quantile(&row.samples, share));
                (row, spread, (index > 0 && spread[1] > 0.0).then(|| first / spread[1]))
            })
        })
    }

    pub fn to_json(&self, case: &str) -> Value {
        let rows = self.figures().map(|(row, [min, median, max], ratio)| {
            json!({
                "measure": row.measure, "contender": row.contender, "rounds": row.samples.len(),
                "median": median, "min": min, "max": max, "ratio": ratio,
            })
        });
        json!({"case": case, "title": self.title, "rows": Value::from_iter(rows)})
    }
}

/// The smallest sample that `share` of them do not exceed.
pub fn quantile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() as f64 * share).ceil() as usize).max(1) - 1]
}

/// The time that has passed `since` then.
pub fn milliseconds(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1e3
}

fn figure(value: f64) -> String {
    let decimals = match value {
        _ if value.fract() == 0.0 => 0,
        100.0.. => 0,
        10.0.. => 1,
        _ => 2,
    };
    format!("{value:.decimals$}")
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.title)?;
        let mut first = "";
        let mut measure = "";
        for (row, spread, ratio) in self.figures() {
            if row.measure != measure {
                measure = &row.measure;
                first = &row.contender;
                writeln!(f, "  {measure}")?;
            }
            let [least, median, most] = spread.map(figure);
            let range = format!("({least} to {most})");
            let ratio = ratio.map(|ratio| format!("{first}: {ratio:.2} times")).unwrap_or_default();
            let line = format!("    {:28} {median:>9} {range:24} {ratio}", row.contender);
            writeln!(f, "{}", line.trim_end())?;
        }
        Ok(())
    }
}
