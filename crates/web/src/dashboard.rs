//! One page, and the data that it polls.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::SystemTime;

use hyper::{StatusCode, Uri};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::time::sleep;

use crate::admin::readiness;
use crate::history::History;
use crate::http::{self, Response, respond, say};
use crate::survey::Survey;

const PAGE: &str = concat!(
    include_str!("page/page.html"),
    "<style>\n",
    include_str!("page/page.css"),
    "</style>\n<script type=\"module\">\n",
    include_str!("page/chart.js"),
    include_str!("page/page.js"),
    "</script>\n",
);

/// Serves a live, read-only page of what `survey` reads, until it is dropped.
pub async fn dashboard(listener: TcpListener, survey: &mut Survey) -> Infallible {
    let history = Arc::<Mutex<History>>::default();
    let shown = history.clone();
    let follow = async {
        loop {
            match survey.read().await {
                Ok(services) => history.lock().record(services, now()),
                Err(error) => history.lock().failed(error.to_string()),
            }
            sleep(Survey::PERIOD).await;
        }
    };
    tokio::select! {
        never = follow => never,
        never = http::serve(listener, move |uri| route(uri, &shown.lock())) => never,
    }
}

fn route(uri: &Uri, history: &History) -> Response {
    match uri.path() {
        "/" => respond("text/html; charset=utf-8", PAGE),
        "/update" => {
            let after = uri.query().and_then(|query| query.strip_prefix("after=")?.parse().ok());
            let update = serde_json::to_vec(&history.since(after.unwrap_or(0), now()));
            respond("application/json", update.unwrap_or_default())
        }
        "/healthz" => say(StatusCode::OK, "ok"),
        "/readyz" => readiness(history.stale(now()).map_or(Ok(()), Err)),
        _ => say(StatusCode::NOT_FOUND, "the dashboard is at /"),
    }
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}
