//! `zklb locks`: who holds a lock, and who waits for it.

use std::io::{self, Write};
use std::time::Duration;

use serde_json::{Value, json};
use tabwriter::TabWriter;
use zklb_lock::Participant;
use zklb_lock::inspect::{Inspector, Participants};
use zklb_log::plural;
use zklb_zk::{NodePath, ZooKeeper};

use crate::config::shared::Output;
use crate::config::zookeeper::ZooKeeperConfig;
use crate::process::terminal::{excerpt, json_line, print_line};

const MAX_ID: usize = 100;
/// The most children of an idle path that are named.
const MAX_OTHERS: usize = 20;

#[derive(Debug, clap::Args)]
pub(crate) struct Flags {
    /// The path of a mutex, read-write lock, semaphore or election, such as /locks/backup
    path: NodePath,

    #[command(flatten)]
    output: Output,

    #[command(flatten)]
    zookeeper: ZooKeeperConfig,
}

pub(crate) async fn run(Flags { path, output, zookeeper }: Flags) -> anyhow::Result<()> {
    let zk = ZooKeeper::open(zookeeper.load()?);
    let found =
        async { Inspector::new(zk.clone(), path.as_str())?.participants(usize::MAX).await }.await;
    zk.close().await;
    let found = found?;
    Ok(print_line(if output.json {
        json_line(&as_json(&path, &found))?
    } else {
        table(&path, found)?
    })?)
}

fn as_json(path: &NodePath, Participants { holders, waiters, .. }: &Participants) -> Value {
    let one = |it: &Participant| {
        let (host, pid) = it.host_and_pid();
        json!({
            "id": it.id, "host": host, "pid": pid, "claim": it.claim.to_string(), "age_ms": it.age.as_millis() as u64,
            "token": it.token, "session": format!("{:#x}", it.session), "node": it.node,
        })
    };
    let [holders, waiters] = [holders, waiters].map(|all| Value::from_iter(all.iter().map(one)));
    json!({ "path": path.as_str(), "holders": holders, "waiters": waiters })
}

fn table(path: &NodePath, found: Participants) -> io::Result<String> {
    let Participants { holders, waiters, others, .. } = found;
    if holders.is_empty() && waiters.is_empty() {
        return Ok(idle(path, others));
    }
    let mut text = TabWriter::new(Vec::new());
    let [holding, waiting] = [&holders, &waiters].map(|all| all.len() as u64);
    writeln!(text, "{path}: {}, {}", plural(holding, "holder"), plural(waiting, "waiter"))?;
    writeln!(text, "  STATE\tWHO\tCLAIM\tAGE\tTOKEN\tSESSION")?;
    for (state, all) in [("holds", holders), ("waits", waiters)] {
        for Participant { id, claim, age, token, session, .. } in all {
            let who = if id.is_empty() { "-".into() } else { excerpt(&id, MAX_ID) };
            let age = humantime::format_duration(Duration::from_secs(age.as_secs()));
            let session = if session == 0 {
                "none: it never expires".into()
            } else {
                format!("{session:#x}")
            };
            writeln!(text, "  {state}\t{who}\t{claim}\t{age}\t{token}\t{session}")?;
        }
    }
    let text = text.into_inner().map_err(|error| error.error().kind())?;
    Ok(String::from_utf8_lossy(&text).trim_end().into())
}

/// Describes a path that nobody holds. Its children are listed, since it may be the parent of the lock that was meant.
fn idle(path: &NodePath, mut others: Vec<String>) -> String {
    let mut text = format!("nobody holds {path}");
    if !others.is_empty() {
        others.sort();
        let named =
            Vec::from_iter(others.iter().take(MAX_OTHERS).map(|name| excerpt(name, MAX_ID)));
        let more = if others.len() > named.len() { ", and more" } else { "" };
        text += &format!("; below it are {}{more}", named.join(", "));
    }
    text
}
