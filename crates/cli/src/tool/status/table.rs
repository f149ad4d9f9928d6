//! Services as text, in columns.

use std::io::{self, Write};

use tabwriter::TabWriter;
use zklb_registry::{Protocol, State};
use zklb_web::{ServerStatus, ServiceStatus};

use crate::process::terminal::{plural, tame};
use crate::tool::target::SHORT_ID;

const BAR_WIDTH: f64 = 10.0;
const MAX_ZONE: usize = 24;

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
    let sessions: u64 = servers.iter().map(|server| u64::from(server.connections)).sum();
    let (sessions, count) = (plural(sessions, "session"), plural(servers.len() as u64, "server"));
    let mut text = TabWriter::new(Vec::new());
    writeln!(text, "{}: {sessions} on {count}", shown(name, usize::MAX))?;

    // The column is there only where it has something to show.
    let has_programs = servers.iter().any(|server| server.program.is_some());
    let programs = |cell: &str| if has_programs { format!("{cell}\t") } else { String::new() };
    if !servers.is_empty() {
        let program = programs("PROGRAM");
        writeln!(text, "  SERVER\tID\tSESSIONS\tLOAD\tCAP\tWEIGHT\tZONE\t{program}STATE")?;
    }
    let highest = servers.iter().map(load).fold(f64::MIN_POSITIVE, f64::max);
    for server in servers {
        let ServerStatus { endpoint, connections, weight, .. } = server;
        let id = shown(&server.id, SHORT_ID);
        let bar = "█".repeat((load(server) / highest * BAR_WIDTH).ceil() as usize);
        let cap = server.max_connections.map_or("-".into(), |cap| cap.to_string());
        let zone = shown(server.zone.as_deref().unwrap_or("-"), MAX_ZONE);
        let state = state(server, leader.as_ref() == Some(endpoint));
        let program = programs(server.program.as_deref().unwrap_or("-"));
        writeln!(
            text,
            "  {endpoint}\t{id}\t{connections}\t{bar}\t{cap}\t{weight}\t{zone}\t{program}{state}"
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
    if let Some(error) = error {
        writeln!(text, "  error: {}", shown(error, usize::MAX))?;
    }
    let text = text.into_inner().map_err(|error| error.error().kind())?;
    Ok(String::from_utf8_lossy(&text).trim_end().into())
}

fn load(server: &ServerStatus) -> f64 {
    f64::from(server.connections) / f64::from(server.weight.get())
}

fn state(server: &ServerStatus, leads: bool) -> String {
    let state = if server.state == State::Up { "up" } else { "draining" };
    let protocol = match server.protocol {
        Protocol::Framed => "",
        Protocol::Stream => ", stream",
        Protocol::Tcp => ", tcp",
        _ => ", unknown protocol",
    };
    let ramp =
        if server.ramp < 100 { format!(", warming {}%", server.ramp) } else { String::new() };
    let tls = if server.tls { ", TLS" } else { "" };
    format!("{state}{ramp}{}{protocol}{tls}", if leads { ", leader" } else { "" })
}

/// The first `limit` characters of text from ZooKeeper.
fn shown(text: &str, limit: usize) -> String {
    tame(String::from_iter(text.chars().take(limit)).as_bytes(), &[])
}
