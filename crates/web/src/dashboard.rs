//! The dashboard: one page and its data for people, and for Prometheus the fleet's metrics and the targets to scrape.

mod history;
mod metrics;
mod pace;
mod samples;
mod shares;
mod targets;
#[cfg(test)]
mod tests;
mod timeline;
mod view;

use std::borrow::Cow;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::SystemTime;

use hyper::{StatusCode, Uri};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use serde::Serialize;
use tokio::net::TcpListener;
use tokio::time::{Instant, sleep};

use self::history::History;
use crate::admin::{METRICS_TYPE, readiness};
use crate::http::{self, Response, plain_text, respond};
use crate::survey::Survey;

const PAGE: &str = concat!(
    include_str!("dashboard/page/page.html"),
    "<style>\n",
    include_str!("dashboard/page/page.css"),
    "</style>\n<script type=\"module\">\n",
    include_str!("dashboard/page/text.js"),
    include_str!("dashboard/page/trouble.js"),
    include_str!("dashboard/page/data.js"),
    include_str!("dashboard/page/chart.js"),
    include_str!("dashboard/page/card.js"),
    include_str!("dashboard/page/page.js"),
    "</script>\n",
);

/// Serves what `survey` reads, until it is dropped: a live, read-only page at `/`, and for Prometheus the
/// fleet's `/metrics` and the admin ports as HTTP service discovery at `/targets`.
pub async fn dashboard(listener: TcpListener, survey: &mut Survey) -> Infallible {
    let history = Arc::<Mutex<History>>::default();
    let shown = history.clone();
    let follow = async {
        loop {
            let began = Instant::now();
            match survey.read().await {
                Ok(services) => history.lock().record(services, now()),
                Err(error) => history.lock().failed(error.to_string()),
            }
            let pause = history.lock().pace.pause_after(began.elapsed());
            sleep(pause).await;
        }
    };
    tokio::select! {
        never = follow => never,
        never = http::serve(listener, move |uri| route(uri, &shown.lock(), now())) => never,
    }
}

fn route(uri: &Uri, history: &History, now: u64) -> Response {
    let after = parameter(uri, "after").and_then(|after| after.parse().ok()).unwrap_or(0);
    match uri.path() {
        "/" => respond("text/html; charset=utf-8", PAGE),
        "/view" => json(history.view(after, now)),
        "/chart" => {
            json(history.samples.chart(&parameter(uri, "service").unwrap_or_default(), after))
        }
        "/metrics" => respond(METRICS_TYPE, metrics::render(history, now)),
        // Before the first read this is an error, because Prometheus keeps its targets after an error, but drops them
        // after an empty list.
        "/targets" if history.read_at.is_none() => readiness(history.fresh(now)),
        "/targets" => json(history.targets.groups()),
        "/healthz" => plain_text(StatusCode::OK, "ok"),
        "/readyz" => readiness(history.fresh(now)),
        _ => plain_text(
            StatusCode::NOT_FOUND,
            "the dashboard is at /, and has /metrics and /targets",
        ),
    }
}

fn parameter<'a>(uri: &'a Uri, name: &str) -> Option<Cow<'a, str>> {
    let mut pairs = uri.query()?.split('&');
    let value = pairs.find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))?;
    percent_decode_str(value).decode_utf8().ok()
}

fn json(body: impl Serialize) -> Response {
    respond("application/json", serde_json::to_vec(&body).unwrap_or_default())
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}
