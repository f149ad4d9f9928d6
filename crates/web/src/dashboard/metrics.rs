//! The fleet in Prometheus's text format. What is not known has no sample.

use prometheus::{
    GaugeVec, Registry, TextEncoder, register_gauge_vec_with_registry as gauges,
    register_gauge_with_registry as gauge,
};
use zklb_registry::State;

use super::history::History;
use super::shares::{imbalance, shares};
use super::timeline::{Change, is_unreadable};
use crate::survey::ServiceStatus;

pub(super) fn render(history: &History, now: u64) -> String {
    let text = |all: Registry| TextEncoder::new().encode_to_string(&all.gather());
    readings(history, now).and_then(text).unwrap_or_default()
}

/// Reads the gauges into a new registry, so that a server's series disappear when the server does.
fn readings(history: &History, now: u64) -> prometheus::Result<Registry> {
    let all = Registry::new_custom(Some("zklb_fleet".into()), None)?;
    let is_fresh = history.fresh(now).is_ok();
    gauge!("zookeeper_up", "Whether ZooKeeper answers the dashboard.", all)?.set(is_fresh.into());
    if is_fresh {
        read_services(history, &all)?;
        read_servers(&history.services, &all)?;
    }
    Ok(all)
}

fn read_services(history: &History, all: &Registry) -> prometheus::Result<()> {
    let servers = gauges!("servers", "Listed servers.", &["service", "state"], all)?;
    let family = |name, help| gauges!(name, help, &["service"], all);
    let families = [
        family("lost_servers", "Servers that were lately lost with sessions, and are not back.")?,
        family("standbys", "Servers that wait to succeed the leader.")?,
        family("listeners", "Listeners and connectors.")?,
        family("kept_drains", "Addresses under a drain that outlasts restarts.")?,
        family("imbalance_ratio", "The largest gap between a count and its fair share.")?,
        family("primaries", "A database's servers that claim to be the primary.")?,
        family("primary_disputed", "Whether no claimant to be a database's primary gets writes.")?,
    ];
    let unreadable = family("unreadable", "Whether ZooKeeper refuses to show some of it.")?;
    for service in &history.services {
        let name = service.service.as_str();
        unreadable.with_label_values(&[name]).set(service.error.is_some().into());
        if is_unreadable(service) {
            continue;
        }
        for (label, state) in
            [("up", State::Up), ("draining", State::Draining), ("down", State::Down)]
        {
            let count = service.servers.iter().filter(|server| server.state == state).count();
            servers.with_label_values(&[name, label]).set(count as f64);
        }
        let lost = history.timeline.missing_from(name).filter(|it| it.change == Change::Lost);
        let is_database = service.servers.iter().any(|server| server.role.is_some());
        let primaries = service.servers.iter().filter(|server| server.role == Some("primary"));
        let values = [
            Some(lost.count() as f64),
            service.leader.is_some().then_some(service.standbys.len() as f64),
            Some(service.listeners.len() as f64),
            Some(service.kept_drains.len() as f64),
            imbalance(&service.servers, &shares(&service.servers)),
            is_database.then_some(primaries.count() as f64),
            is_database.then_some((!service.disputed.is_empty()).into()),
        ];
        set(&families, &[name], values);
    }
    Ok(())
}

fn read_servers(services: &[ServiceStatus], all: &Registry) -> prometheus::Result<()> {
    let family = |name, help| gauges!(name, help, &["service", "server"], all);
    let families = [
        family("server_sessions", "The count that it publishes.")?,
        family("server_fair_sessions", "The count that it would have if all were level.")?,
        family("server_max_sessions", "The cap on sessions.")?,
        family("server_weight", "Capacity relative to the other servers.")?,
        family("server_draining", "Whether it is draining.")?,
        family("server_down", "Whether its program fails the health check.")?,
        family("server_traffic_bytes_per_second", "Its recent traffic in both directions.")?,
        family("server_lag_seconds", "How far a database's replica is behind its primary.")?,
    ];
    let info = gauges!("server_info", "Always 1.", &["service", "server", "zone"], all)?;
    let work = gauges!(
        "server_work",
        "Its recent work, if it is balanced by that.",
        &["service", "server", "unit"],
        all
    )?;
    let help = "When its program went down, in seconds since 1970.";
    let down_since =
        gauges!("server_down_since_seconds", help, &["service", "server", "cause"], all)?;
    for ServiceStatus { service, servers, .. } in services {
        for (server, share) in servers.iter().zip(shares(servers)) {
            let values = [
                server.is_counted.then_some(server.connections.into()),
                share,
                server.max_connections.map(f64::from),
                Some(server.weight.get().into()),
                Some(server.is_draining().into()),
                Some((server.state == State::Down).into()),
                server.traffic.map(|traffic| traffic as f64),
                server.lag_ms.map(|ms| ms as f64 / 1e3),
            ];
            set(&families, &[service, &server.endpoint], values);
            if let Some((figure, rate)) = server.work.zip(server.work_rate()) {
                work.with_label_values(&[service, &server.endpoint, figure.unit.name()]).set(rate);
            }
            if let Some(down) = &server.down {
                down_since
                    .with_label_values(&[service, &server.endpoint, &down.cause])
                    .set((down.since / 1000) as f64);
            }
            let zone = server.zone.as_deref().unwrap_or_default();
            info.with_label_values(&[service, &server.endpoint, zone]).set(1.0);
        }
    }
    Ok(())
}

fn set<const N: usize>(families: &[GaugeVec; N], labels: &[&str], values: [Option<f64>; N]) {
    for (family, value) in families.iter().zip(values) {
        value.inspect(|value| family.with_label_values(labels).set(*value));
    }
}
