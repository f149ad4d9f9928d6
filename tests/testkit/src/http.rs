//! HTTP to a port on loopback.

use ureq::http::Request;

use crate::wait::in_time;

/// The status and the body that `GET path` gets.
pub async fn get(port: u16, path: &str) -> (u16, String) {
    request("GET", port, path, String::new()).await
}

/// The status and the body that any request gets.
pub async fn request(method: &str, port: u16, path: &str, body: String) -> (u16, String) {
    let request = Request::builder().method(method).uri(format!("http://127.0.0.1:{port}{path}"));
    let request = request.body(body).unwrap();
    let exchange = tokio::task::spawn_blocking(move || blocking(request));
    in_time("an HTTP response", exchange).await.unwrap().unwrap()
}

fn blocking(request: Request<String>) -> Result<(u16, String), ureq::Error> {
    let agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build();
    let mut response = agent.new_agent().run(request)?;
    Ok((response.status().as_u16(), response.body_mut().read_to_string()?))
}

/// The sum of the series of `name` on `/metrics` that have all of `labels`, such as `reason="full"`.
pub async fn metric(port: u16, name: &str, labels: &[&str]) -> f64 {
    let (_, text) = get(port, "/metrics").await;
    let matches = |series: &str| {
        series.split('{').next() == Some(name) && labels.iter().all(|label| series.contains(label))
    };
    let samples = text.lines().filter_map(|line| line.rsplit_once(' '));
    let values =
        samples.filter(|(series, _)| matches(series)).map(|(_, n)| n.parse::<f64>().unwrap());
    values.reduce(|a, b| a + b).unwrap_or_else(|| panic!("no {name} with {labels:?} in\n{text}"))
}
