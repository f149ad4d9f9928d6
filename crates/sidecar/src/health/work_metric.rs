//! Reading a program's own figure of work from its metrics, in Prometheus's text format.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use zklb_log::{info, warn};
use zklb_server::WorkReporter;

use super::error::ProbeError;
use super::probe::Prober;
use super::{Check, CheckUrl};

const PERIOD: Duration = Duration::from_secs(2);

/// Where a program says how much work it has.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct WorkMetric {
    pub(super) name: String,
    pub(super) url: CheckUrl,
}

/// The sum of a metric over all its labels.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Reading {
    Gauge(f64),
    Counter(f64),
}

impl WorkMetric {
    /// Reports the metric every few seconds: a gauge as it is, and a counter by how fast it grows.
    pub(super) async fn keep_reporting(
        &self,
        prober: &Prober,
        check: &Check,
        reporter: WorkReporter,
    ) -> Infallible {
        let Self { name, url } = self;
        let mut last = None::<(f64, Instant)>;
        let mut has_warned = false;
        reporter.expect_reports();
        loop {
            let page = prober.fetch(check, url).await.map_err(|error| match error {
                ProbeError::HealthPort(port, cause) => format!("its port {port} fails: {cause}"),
                other => other.to_string(),
            });
            let reading = page.and_then(|page| {
                read(&String::from_utf8_lossy(&page), name)
                    .ok_or_else(|| "it has no number under that name".into())
            });
            match reading {
                Ok(Reading::Gauge(value)) => reporter.report(value),
                // A counter that has fallen has begun again, and gives a negative rate, which is ignored.
                Ok(Reading::Counter(total)) => {
                    if let Some((before, at)) = last.replace((total, Instant::now())) {
                        reporter.report((total - before) / at.elapsed().as_secs_f64());
                    }
                }
                Err(ref cause) if !has_warned => {
                    warn!(
                        "cannot read {name} from the metrics of {}, so it is balanced by its count: {cause}",
                        prober.program
                    );
                }
                Err(_) => {}
            }
            if has_warned && reading.is_ok() {
                info!("{name} can be read again from the metrics of {}", prober.program);
            }
            has_warned = reading.is_err();
            sleep(PERIOD).await;
        }
    }
}

fn read(page: &str, name: &str) -> Option<Reading> {
    let value = |line: &str| {
        let rest = line.trim_start().strip_prefix(name)?;
        // A label's value can hold spaces and braces, but nothing after the labels can hold a brace.
        let rest = if rest.starts_with('{') {
            rest.rsplit_once('}')?.1
        } else {
            rest.strip_prefix([' ', '\t'])?
        };
        rest.split_whitespace().next()?.parse::<f64>().ok().filter(|it| it.is_finite())
    };
    let total = page.lines().filter_map(value).reduce(|a, b| a + b)?;
    let is_counter = ["_total", "_sum", "_count"].iter().any(|suffix| name.ends_with(suffix));
    let kind = page
        .lines()
        .find_map(|line| line.strip_prefix("# TYPE ")?.strip_prefix(name)?.strip_prefix(' '));
    Some(match kind.map_or(is_counter, |kind| kind.trim() == "counter") {
        true => Reading::Counter(total),
        false => Reading::Gauge(total),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_metric_is_summed_over_its_labels_and_is_a_counter_by_its_type_or_else_its_name() {
        let page = "# TYPE queue gauge\r\nqueue{room=\"a} 9\"} 2 1700000000\r\nqueue{room=\"b\"} 1.5e1\nqueue_limit 99\n\
                    queue{room=\"c\"} NaN\n# TYPE cpu counter\ncpu 7\nseconds_sum 3\n# TYPE thread_count gauge\nthread_count 4\n";
        let readings =
            ["queue", "cpu", "seconds_sum", "thread_count", "seconds"].map(|name| read(page, name));
        let gauge = |it| Some(Reading::Gauge(it));
        let counter = |it| Some(Reading::Counter(it));
        assert_eq!(readings, [gauge(17.0), counter(7.0), counter(3.0), gauge(4.0), None]);
    }
}
