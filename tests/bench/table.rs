//! Samples from interleaved rounds, shown as medians, ranges and ratios.

use std::fmt;

/// How many times each contender runs.
pub const ROUNDS: usize = 5;

struct Row {
    measure: &'static str,
    contender: &'static str,
    samples: Vec<f64>,
}

pub struct Table {
    title: String,
    rows: Vec<Row>,
}

impl Table {
    pub fn new(title: impl Into<String>) -> Self {
        Self { title: title.into(), rows: Vec::new() }
    }

    /// The first contender of a measure is ours, and is compared with the rest.
    pub fn add(&mut self, measure: &'static str, contender: &'static str, sample: f64) {
        match self.rows.iter_mut().find(|row| (row.measure, row.contender) == (measure, contender))
        {
            Some(row) => row.samples.push(sample),
            None => self.rows.push(Row { measure, contender, samples: vec![sample] }),
        }
    }
}

/// The smallest sample that `share` of them do not exceed.
pub fn quantile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() as f64 * share).ceil() as usize).max(1) - 1]
}

fn figure(value: f64) -> String {
    let decimals = if value.fract() == 0.0 || value >= 100.0 {
        0
    } else if value >= 10.0 {
        1
    } else {
        2
    };
    format!("{value:.decimals$}")
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.title)?;
        let first =
            |row: &Row| self.rows.iter().position(|other| other.measure == row.measure).unwrap();
        let mut rows: Vec<_> = self.rows.iter().enumerate().collect();
        rows.sort_by_key(|(_, row)| first(row));
        for (index, row) in rows {
            let [least, median, most] = [0.0, 0.5, 1.0].map(|share| quantile(&row.samples, share));
            let range = format!("({} to {})", figure(least), figure(most));
            write!(
                f,
                "  {:34} {:22} {:>9} {range:24}",
                row.measure,
                row.contender,
                figure(median)
            )?;
            if index != first(row) && median > 0.0 {
                write!(f, " zklb: {:.2}x", quantile(&self.rows[first(row)].samples, 0.5) / median)?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
