//! `zklb elect`: one running copy of a command, or a view of who leads.

use std::ffi::OsString;
use std::pin::pin;

use anyhow::anyhow;
use clap::builder::BoolishValueParser;
use futures_util::{StreamExt, TryStreamExt};
use zklb_election::{Election, Leadership, Observer};
use zklb_log::warn;

use crate::config::sources::Sources;
use crate::process::exit::BAD_COMMAND_LINE;
use crate::process::signals;
use crate::process::terminal::{escape_controls, print_line};
use crate::tool::wrapper::{self, ContenderFlags};

#[derive(Debug, clap::Args)]
#[command(after_help = wrapper::STATUSES)]
pub(crate) struct Flags {
    #[command(flatten)]
    sources: Sources,

    /// The election's path in ZooKeeper, such as /elections/scheduler
    path: String,

    /// Print the id of each leader, rather than be a candidate
    #[arg(long, env = "ZKLB_ELECT_WATCH", value_parser = BoolishValueParser::new())]
    watch: bool,

    /// The command and its arguments. It finds its term in ZKLB_FENCING_TOKEN
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,

    #[command(flatten)]
    contender: ContenderFlags,
}

pub(crate) async fn run(
    Flags { sources, path, watch, command, contender }: Flags,
) -> anyhow::Result<()> {
    sources.forbid_both("watch", "timeout")?;
    sources.refuse_if(
        watch && command.is_empty(),
        &["id", "timeout"],
        "is for a candidate; leave it out with --watch",
    )?;
    if command.is_empty() && !watch || !command.is_empty() && sources.is_explicit("watch") {
        return Err(anyhow!("give either a command or --watch").context(BAD_COMMAND_LINE));
    }
    if command.is_empty() {
        return follow(Observer::open(contender.zookeeper.load()?, &path)?).await;
    }
    let locks = contender.locks()?;
    let campaign = async {
        let election = Election::new(&locks, &path)?;
        match contender.timeout {
            None => election.campaign(locks.id()).await.map(Some),
            Some(timeout) => election.campaign_timeout(locks.id(), timeout).await,
        }
    };
    wrapper::run(&locks, ("the leadership of", &path), campaign, Leadership::guard, &command).await
}

async fn follow(observer: Observer) -> anyhow::Result<()> {
    let mut leaders = pin!(observer.leaders().take_until(signals::stop()?));
    while let Some(leader) = leaders.try_next().await? {
        match leader {
            Some(leader) => print_line(escape_controls(&leader.value, &[]))?,
            None => warn!("there is no leader"),
        }
    }
    Ok(())
}
