use std::num::NonZeroU32;
use std::time::Duration;

use serde_json::{Value, json, to_value};
use zklb_registry::{Protocol, State};

use super::history::History;
use super::metrics;
use super::timeline::{MAX_EVENTS, MAX_MISSING, MISSING_FOR_MS};
use crate::survey::{ListenerStatus, ServerStatus, ServiceStatus};

fn server(port: u16, connections: u32) -> ServerStatus {
    ServerStatus {
        role: None,
        lag_ms: None,
        id: format!("id-{port}"),
        address: "a".into(),
        port,
        endpoint: format!("a:{port}"),
        name: format!("a:{port}"),
        kind: None,
        down: None,
        loopback_host: None,
        connections,
        finishing: 0,
        max_connections: None,
        weight: NonZeroU32::MIN,
        ramp: 100,
        zone: None,
        state: State::Up,
        protocol: Protocol::Framed,
        tls: false,
        program: None,
        is_counted: true,
        traffic: None,
        work: None,
        keys: None,
        admin: None,
    }
}

fn draining(port: u16) -> ServerStatus {
    ServerStatus { state: State::Draining, ..server(port, 5) }
}

fn uncounted(port: u16) -> ServerStatus {
    ServerStatus { is_counted: false, ..server(port, 0) }
}

fn service(name: &str, servers: impl IntoIterator<Item = ServerStatus>) -> ServiceStatus {
    ServiceStatus { service: name.into(), servers: Vec::from_iter(servers), ..Default::default() }
}

fn work(servers: impl IntoIterator<Item = ServerStatus>) -> Vec<ServiceStatus> {
    vec![service("work", servers)]
}

fn view(history: &History, after: u64) -> Value {
    to_value(history.view(after, 0)).unwrap()
}

fn described(events: &Value) -> Vec<String> {
    let describe =
        |event: &Value| format!("{} {}", event["endpoint"], event["change"]).replace('"', "");
    events.as_array().unwrap().iter().map(describe).collect()
}

fn missing(history: &History) -> Vec<String> {
    described(&view(history, 0)["services"][0]["outline"]["missing"])
}

#[test]
fn each_change_is_one_event_and_the_first_read_is_none() {
    let mut history = History::default();
    let restarted = ServerStatus { id: "new".into(), ..server(3, 5) };
    history.record(work([server(1, 5), server(2, 5), server(3, 5), uncounted(5)]), 10);
    history.record(work([draining(2), restarted.clone(), server(4, 5)]), 20);
    // The clock has been set back.
    history.record(work([restarted, server(4, 5)]), 5);

    let all = ["a:1 lost", "a:5 gone", "a:2 draining", "a:3 restarted", "a:4 joined", "a:2 left"];
    assert_eq!(described(&view(&history, 0)["events"]), all);
    assert_eq!(described(&view(&history, 20)["events"]), ["a:2 left"]);
}

#[test]
fn a_lost_server_stays_until_it_is_back_or_its_time_is_up_even_if_its_folder_goes() {
    let mut history = History::default();
    history.record(work([server(1, 5), server(2, 5), draining(3)]), 10);
    history.record(vec![], 20);
    assert_eq!(missing(&history), ["a:1 lost", "a:2 lost"]);
    history.record(work([server(1, 0)]), 19 + MISSING_FOR_MS);
    assert_eq!(missing(&history), ["a:2 lost"]);
    history.record(work([server(1, 0)]), 20 + MISSING_FOR_MS);
    assert_eq!(missing(&history), [""; 0]);

    // A service that cannot be read has not lost its servers.
    let refused = ServiceStatus { error: Some("no permission".into()), ..service("work", []) };
    history.record(vec![refused], 30 + MISSING_FOR_MS);
    assert_eq!(missing(&history), [""; 0]);
    let text = metrics::render(&history, 0);
    assert!(
        text.contains("unreadable{service=\"work\"} 1") && !text.contains("servers{"),
        "{text}"
    );
}

#[test]
fn a_fleet_that_is_read_too_seldom_to_see_a_drain_is_not_said_to_lose_servers() {
    let mut history = History::default();
    history.record(work((0..4000).map(|port| server(port, 5))), 10);
    assert_eq!(history.pace.period(), Duration::from_millis(2005));
    assert!(history.fresh(5000).is_ok());
    history.record(work([]), 20);
    let missing = missing(&history);
    assert!(missing.len() == MAX_MISSING && missing.iter().all(|it| it.ends_with("gone")));
}

#[test]
fn the_page_of_a_busy_fleet_gets_little_and_what_is_kept_is_bounded() {
    let fleet = |tick: u16| {
        let server =
            |port| ServerStatus { traffic: Some(1 << 20), ..server(port, (tick + port).into()) };
        let small = (1..50).map(|n| service(&format!("service-{n:02}"), (0..4).map(server)));
        let large = service("a-large-one", (0..103).chain([200 + tick % 2]).map(server));
        Vec::from_iter([large].into_iter().chain(small))
    };
    let mut history = History::default();
    (1..400).for_each(|tick| history.record(fleet(tick), u64::from(tick) * 1000));
    let line = &history.samples.chart("service-01", 0)["a:3"];
    assert_eq!((line.len(), line.last()), (301, Some(&(399_000, 402))));
    assert_eq!(described(&view(&history, 0)["events"]).len(), MAX_EVENTS);
    assert!(history.pace.sees_every_drain());

    // Only the large service has changed in more than its loads.
    let outlines = |view: &Value| view.to_string().matches("outline").count();
    assert_eq!((outlines(&view(&history, 0)), outlines(&view(&history, 398_000))), (50, 1));
    assert!(view(&history, 399_000).to_string().len() < 10_000);
    assert_eq!(
        to_value(history.samples.chart("a-large-one", 398_000)).unwrap(),
        json!({ "most": [[399_000, 600]], "median": [[399_000, 451]], "fewest": [[399_000, 399]] })
    );
    assert_eq!(history.samples.chart("service-01", 0).len(), 4);
}

#[test]
fn metrics_go_by_weight_and_cap_and_have_no_sample_for_what_is_unknown() {
    let heavy =
        ServerStatus { weight: NonZeroU32::new(3).unwrap(), traffic: Some(7), ..server(2, 49) };
    let capped =
        ServerStatus { max_connections: Some(10), zone: Some("\"}\n\\".into()), ..server(3, 10) };
    let mut history = History::default();
    history.record(work([server(1, 31), heavy, capped, draining(4), uncounted(5)]), 10);

    let text = metrics::render(&history, 10);
    let values = |name: &str| {
        let samples = text.lines().filter(|line| line.starts_with(&format!("zklb_fleet_{name}{{")));
        Vec::from_iter(samples.filter_map(|line| line.rsplit(' ').next())).join(" ")
    };
    assert_eq!(values("server_sessions"), "31 49 10 5");
    assert_eq!(values("server_fair_sessions"), "20 60 10");
    assert_eq!(values("imbalance_ratio"), "0.5");
    assert_eq!(values("server_draining"), "0 0 0 1 0");
    assert_eq!(values("servers"), "0 1 4");
    let sparse = ["server_max_sessions", "server_traffic_bytes_per_second", "standbys"];
    assert_eq!(sparse.map(values), ["10", "7", ""]);
    assert!(text.contains(r#"zone="\"}\n\\"} 1"#), "{text}");

    let stale = metrics::render(&history, 10_000);
    assert!(stale.lines().filter(|line| !line.starts_with('#')).eq(["zklb_fleet_zookeeper_up 0"]));
}

#[test]
fn an_admin_port_is_one_target_and_outlasts_its_record_for_a_while() {
    let with_admin =
        |port, admin: &str| ServerStatus { admin: Some(admin.into()), ..server(port, 0) };
    let listener = ListenerStatus { admin: Some("a:9090".into()), ..Default::default() };
    let chat = ServiceStatus { listeners: vec![listener], ..service("chat", []) };
    let servers = [with_admin(1, "a:9090"), with_admin(2, "a:9090"), with_admin(3, "b/path?x=:1")];
    let mut history = History::default();
    history.record(vec![chat, service("work", servers)], 10);

    let labels = json!({ "__meta_zklb_services": "/chat/work/" });
    history.record(vec![], 10 + MISSING_FOR_MS);
    assert_eq!(history.targets.groups(), [json!({ "targets": ["a:9090"], "labels": labels })]);
    history.record(vec![], 11 + MISSING_FOR_MS);
    assert!(history.targets.groups().is_empty());
}
