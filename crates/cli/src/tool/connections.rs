//! `zklb connections`: lists or closes the streams of a running sidecar, through its control socket.

use std::cmp::{Ordering, Reverse};
use std::io::{ErrorKind, Write};
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use bytesize::ByteSize;
use serde::Serialize;
use tabwriter::TabWriter;
use zklb_log::plural;
use zklb_net::canonical;
use zklb_registry::{Address, Host, ParseError, WorkUnit};
use zklb_sidecar::agent::{AgentError, Inspection, LiveConnection, inspect};

use crate::config::values::{positive, time};
use crate::process::access_log::timestamp;
use crate::process::terminal::{describe_work, escape_controls, json_line, print_line};

// The filters have no variables, since one that is set for other commands would hide connections unnoticed.
#[derive(Debug, clap::Args)]
#[command(
    after_help = "Run it as the user of that process. The oldest connections come first, unless --heaviest is given."
)]
pub(crate) struct Flags {
    /// The control socket of a listener, a forwarder or an agent
    #[arg(long, env = "ZKLB_CONTROL", value_name = "PATH")]
    control: PathBuf,

    /// List only the streams of this service
    #[arg(long, value_name = "NAME")]
    service: Option<String>,

    /// List only the streams from this client; with no port, from any
    #[arg(long, value_name = "IP[:PORT]", value_parser = client)]
    client: Option<Endpoint>,

    /// List only the streams to this server or program
    #[arg(long, value_name = "HOST[:PORT]", value_parser = endpoint)]
    server: Option<Endpoint>,

    /// List only the streams that have been idle this long
    #[arg(long, value_name = "TIME", value_parser = time)]
    idle: Option<Duration>,

    /// List only the N streams that do the most work, or 10 without N
    #[arg(long, value_name = "N", num_args = 0..=1, default_missing_value = "10", value_parser = positive)]
    heaviest: Option<NonZeroU32>,

    /// Print a line of JSON for each stream
    #[arg(long)]
    json: bool,

    /// Reset this client's stream; the status is 1 if there is none
    #[arg(long, value_name = "IP:PORT", value_parser = one_client, conflicts_with_all = ["client", "server", "idle", "heaviest"])]
    close: Option<SocketAddr>,
}

/// A host and a port to filter by. With no port it matches every port.
#[derive(Clone, Debug)]
struct Endpoint(Host, Option<u16>);

fn endpoint(text: &str) -> Result<Endpoint, ParseError> {
    zklb_net::host_and_port(text).map(|(host, port)| Endpoint(host, port))
}

fn client(text: &str) -> anyhow::Result<Endpoint> {
    let client = endpoint(text).ok().filter(|Endpoint(host, _)| host.ip().is_some());
    client.context("write an IP address, with or without a port")
}

fn one_client(text: &str) -> anyhow::Result<SocketAddr> {
    text.trim()
        .parse()
        .map(canonical)
        .map_err(|_| anyhow!("write an IP address and a port, as the list shows them"))
}

impl Endpoint {
    fn matches(&self, address: &str) -> bool {
        let Self(host, port) = self;
        address
            .parse()
            .is_ok_and(|it: Address| it.host() == host && port.is_none_or(|port| port == it.port()))
    }
}

impl Flags {
    fn selects(&self, connection: &LiveConnection) -> bool {
        self.service.as_ref().is_none_or(|service| *service == connection.service)
            && self.client.as_ref().is_none_or(|it| it.matches(&connection.client.to_string()))
            && self.server.as_ref().is_none_or(|it| it.matches(&connection.server))
            && self.idle.is_none_or(|idle| Duration::from_millis(connection.idle_ms) >= idle)
    }
}

#[derive(Serialize)]
struct Line<'a> {
    started: String,
    #[serde(flatten)]
    connection: &'a LiveConnection,
}

pub(crate) async fn run(flags: Flags) -> anyhow::Result<()> {
    let close =
        flags.close.map(|client| Inspection::Close { client, service: flags.service.clone() });
    let mut found =
        inspect(&flags.control, close.unwrap_or(Inspection::List)).await.map_err(explain)?;
    found.retain(|connection| flags.selects(connection));
    found.sort_by_key(|connection| (Reverse(connection.duration_ms), connection.client));
    let all = found.len();
    if let Some(most) = flags.heaviest {
        // Units cannot be compared, so busy time comes before bytes.
        let rank = |it: &LiveConnection| (it.work_unit == Some(WorkUnit::Busy), it.work);
        found.sort_by(|a, b| rank(b).partial_cmp(&rank(a)).unwrap_or(Ordering::Equal));
        found.truncate(most.get() as usize);
    }
    if let Some(client) = flags.close {
        ensure!(!found.is_empty(), "there is no connection from {client}");
    }
    if flags.json {
        for connection in &found {
            let started = timestamp(Duration::from_millis(connection.duration_ms)).to_string();
            print_line(json_line(&Line { started, connection })?)?;
        }
        return Ok(());
    }
    let done = match flags.close {
        Some(_) => "closed ".into(),
        None if found.len() < all => format!("{} of ", found.len()),
        None => String::new(),
    };
    Ok(print_line(format_args!("{}{done}{}", table(&found)?, plural(all, "connection")))?)
}

fn explain(error: AgentError) -> anyhow::Error {
    let AgentError::Control { path, cause } = &error else { return error.into() };
    let path = path.display();
    match cause.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
            anyhow!(
                "no process answers at {path}; one must run with that --control, and not be stopping"
            )
        }
        ErrorKind::PermissionDenied => anyhow!("{error}; run this as the user of that process"),
        _ => error.into(),
    }
}

fn table(connections: &[LiveConnection]) -> anyhow::Result<String> {
    let mut text = TabWriter::new(Vec::new());
    if !connections.is_empty() {
        let pinned =
            if connections.iter().any(|it| it.pinned.is_some()) { "\tPINNED BECAUSE" } else { "" };
        writeln!(text, "SERVICE\tCLIENT\tSERVER\tAGE\tIDLE\tIN\tOUT\tWORK{pinned}")?;
    }
    for it @ LiveConnection { client, .. } in connections {
        let [service, server] =
            [&it.service, &it.server].map(|text| escape_controls(text.as_bytes(), &[]));
        let service = if service.is_empty() { "-" } else { &service };
        let [age, idle] = [it.duration_ms, it.idle_ms]
            .map(|ms| humantime::format_duration(Duration::from_secs(ms / 1000)));
        let [bytes_in, bytes_out] = [it.bytes_in, it.bytes_out].map(ByteSize);
        let work = it.work_unit.map_or("-".into(), |unit| describe_work(unit, it.work));
        let pinned = escape_controls(it.pinned.as_deref().unwrap_or_default().as_bytes(), &[]);
        writeln!(
            text,
            "{service}\t{client}\t{server}\t{age}\t{idle}\t{bytes_in}\t{bytes_out}\t{work}\t{pinned}"
        )?;
    }
    let text = String::from_utf8(text.into_inner()?)?;
    Ok(text.lines().flat_map(|line| [line.trim_end(), "\n"]).collect())
}
