//! Services as text, in columns.

use std::io::{self, Write};
use std::time::{Duration, UNIX_EPOCH};

use indicatif::HumanBytes;
use tabwriter::TabWriter;
use zklb_log::plural;
use zklb_registry::{Outage, State};
use zklb_web::{ListenerStatus, ServerStatus, ServiceStatus};

use crate::process::terminal::{MAX_CAUSE, describe_work, excerpt};
use crate::tool::target::SHORT_ID;

const BAR_WIDTH: f64 = 10.0;
/// The most characters of a zone, or of an id that is no UUID.
const MAX_LABEL: usize = 24;
const MAX_HOST: usize = 64;
/// The last time that RFC 3339 can express, in seconds since 1970.
const END_OF_9999: u64 = 253_402_300_799;

pub(super) fn render(services: &[ServiceStatus]) -> io::Result<String> {
    if services.is_empty() {
        return Ok("no server has registered; check --zk and --registry-path".into());
    }
    let tables = services.iter().map(table).collect::<io::Result<Vec<_>>>()?;
    Ok(tables.join("\n\n"))
}

fn table(service: &ServiceStatus) -> io::Result<String> {
    let ServiceStatus { service: name, servers, leader, standbys, kept_drains, error, .. } =
        service;
    let mut text = TabWriter::new(Vec::new());
    writeln!(text, "{}: {}", excerpt(name, usize::MAX), totals(servers))?;

    // These columns are there only where they have something to show.
    let column = |is_there, cell: &str| if is_there { format!("{cell}\t") } else { String::new() };
    let has_traffic = servers.iter().any(|server| server.traffic.is_some());
    let has_work = servers.iter().any(|server| server.work.is_some());
    let has_keys = servers.iter().any(|server| server.keys.is_some());
    let has_programs = servers.iter().any(|server| server.program.is_some());
    if !servers.is_empty() {
        let traffic = column(has_traffic, "TRAFFIC");
        let keys = column(has_keys, "KEYS");
        let work = column(has_work, "WORK");
        let program = column(has_programs, "PROGRAM");
        writeln!(
            text,
            "  SERVER\tID\tSESSIONS\t{keys}{work}{traffic}LOAD\tCAP\tWEIGHT\tZONE\t{program}STATE"
        )?;
    }
    let highest = servers.iter().map(load).fold(f64::MIN_POSITIVE, f64::max);
    for server in servers {
        let ServerStatus { endpoint, connections, weight, .. } = server;
        let id = short_id(&server.id);
        let count = if server.is_counted { connections.to_string() } else { "unknown".into() };
        let traffic = column(has_traffic, &traffic(server.traffic));
        let keys = column(has_keys, &server.keys.map_or("-".into(), |keys| keys.to_string()));
        let work = column(has_work, &work(server));
        let bar = "█".repeat((load(server) / highest * BAR_WIDTH).ceil() as usize);
        let cap = server.max_connections.map_or("-".into(), |cap| cap.to_string());
        let zone = excerpt(server.zone.as_deref().unwrap_or("-"), MAX_LABEL);
        let state = state(server, leader.as_ref() == Some(endpoint));
        let program = column(has_programs, server.program.as_deref().unwrap_or("-"));
        writeln!(
            text,
            "  {endpoint}\t{id}\t{count}\t{keys}{work}{traffic}{bar}\t{cap}\t{weight}\t{zone}\t{program}{state}"
        )?;
    }
    for server in servers {
        if let Some(outage) = &server.down {
            writeln!(text, "  down: {} {}", server.name, describe(outage))?;
        }
    }
    if !service.disputed.is_empty() {
        writeln!(
            text,
            "  NO WRITES: the primary is disputed; it is claimed by {}",
            service.disputed.join(" and ")
        )?;
    }
    if let Some(leader) = leader {
        writeln!(text, "  leader: {leader}")?;
    }
    if !standbys.is_empty() {
        writeln!(text, "  standing by: {}", standbys.join(", "))?;
    }
    for address in kept_drains {
        let is_listed = servers.iter().any(|server| server.endpoint == *address);
        writeln!(text, "  kept drain: {address}{}", if is_listed { "" } else { " (not listed)" })?;
    }
    // The flush keeps the listeners' columns apart from the servers'.
    text.flush()?;
    write_listeners(&mut text, &service.listeners)?;
    if let Some(error) = error {
        writeln!(text, "  error: {}", excerpt(error, usize::MAX))?;
    }
    let text = text.into_inner().map_err(|error| error.error().kind())?;
    Ok(String::from_utf8_lossy(&text).trim_end().into())
}

fn totals(servers: &[ServerStatus]) -> String {
    let sessions: u64 = servers.iter().map(|server| u64::from(server.connections)).sum();
    let uncounted = servers.iter().filter(|server| !server.is_counted).count() as u64;
    let counted = servers.len() as u64 - uncounted;
    let keys = servers.iter().filter_map(|server| server.keys.map(u64::from)).reduce(|a, b| a + b);
    let keys = keys.map(|keys| format!(" and {}", plural(keys, "key"))).unwrap_or_default();
    let known = format!("{}{keys} on {}", plural(sessions, "session"), plural(counted, "server"));
    let unknown = format!("an unknown number of sessions on {}", plural(uncounted, "server"));
    let totals = match (counted, uncounted) {
        (_, 0) => known,
        (0, _) => unknown,
        _ => format!("{known}, and an unknown number on {uncounted} more"),
    };
    match servers.iter().filter(|server| server.state == State::Down).count() {
        0 => totals,
        down => format!("{totals}, {down} DOWN"),
    }
}

fn describe(Outage { cause, since, .. }: &Outage) -> String {
    let since = UNIX_EPOCH + Duration::from_secs((since / 1000).min(END_OF_9999));
    format!("since {}: {}", humantime::format_rfc3339_seconds(since), excerpt(cause, MAX_CAUSE))
}

/// Listeners with identical records share a row.
fn write_listeners(text: &mut impl Write, listeners: &[ListenerStatus]) -> io::Result<()> {
    if !listeners.is_empty() {
        writeln!(text, "  LISTENER\tLISTENS ON\tVERSION")?;
    }
    for same in listeners.chunk_by(|a, b| a == b) {
        let ListenerStatus { host, version, listen, .. } = &same[0];
        let cell = |text: &Option<String>| excerpt(text.as_deref().unwrap_or("unknown"), MAX_HOST);
        let times = if same.len() > 1 { format!(" ({})", same.len()) } else { String::new() };
        let listen = listen.as_deref().unwrap_or(if host.is_some() { "-" } else { "unknown" });
        writeln!(text, "  {}{times}\t{listen}\t{}", cell(host), cell(version))?;
    }
    Ok(())
}

/// Shortens a UUID. Other registries' ids, such as `member_0000000007`, differ only at the end, so they stay long.
fn short_id(id: &str) -> String {
    let is_uuid = id.split('-').map(str::len).eq([8, 4, 4, 4, 12]);
    excerpt(id, if is_uuid { SHORT_ID } else { MAX_LABEL })
}

fn traffic(bytes_per_second: Option<u64>) -> String {
    match bytes_per_second {
        None => "-".into(),
        // A server publishes 0 for anything this small.
        Some(0) => "<1 KiB/s".into(),
        Some(bytes) => format!("{}/s", HumanBytes(bytes)),
    }
}

fn work(server: &ServerStatus) -> String {
    match (server.work, server.work_rate()) {
        (Some(figure), Some(rate)) => describe_work(figure.unit, rate),
        (Some(_), None) => "unknown".into(),
        (None, _) => "-".into(),
    }
}

fn load(server: &ServerStatus) -> f64 {
    f64::from(server.weighted_connections()) / f64::from(server.weight.get())
}

fn state(server: &ServerStatus, leads: bool) -> String {
    let state = match (server.state, server.is_draining()) {
        (State::Up, _) => "up",
        (State::Down, false) => "DOWN",
        (State::Down, true) => "draining, DOWN",
        _ => "draining",
    };
    let kind = server.kind.map(|kind| format!(", {kind}")).unwrap_or_default();
    let ramp = if server.ramp < 100 && server.state == State::Up {
        format!(", warming {}%", server.ramp)
    } else {
        String::new()
    };
    let tls = if server.tls { ", TLS" } else { "" };
    let finishing = match server.finishing {
        0 => String::new(),
        count => format!(", {count} finishing"),
    };
    let leader = if leads { ", leader" } else { "" };
    let host = server.loopback_host.as_ref().map(|host| format!(", only on {host}"));
    let role = server.role.as_ref().map(|it| format!(", {it}")).unwrap_or_default();
    let lag = server
        .lag_ms
        .filter(|ms| *ms >= 1000)
        .map(|ms| format!(" {}s behind", ms / 1000))
        .unwrap_or_default();
    format!("{state}{role}{lag}{finishing}{ramp}{leader}{kind}{tls}{}", host.unwrap_or_default())
}
