//! `zklb elect`: one running copy of a command, or a view of who leads.

use std::ffi::OsString;
use std::pin::pin;

use clap::builder::BoolishValueParser;
use futures_util::{StreamExt, TryStreamExt};
use tracing::warn;
use zklb_election::{Election, Leadership, Observer};

use crate::signals;
use crate::terminal::{say, tame};
use crate::wrapper::{self, ContenderFlags};

#[derive(Debug, clap::Args)]
#[command(after_help = wrapper::STATUSES)]
pub(crate) struct Flags {
    /// The election's path in ZooKeeper, such as /elections/scheduler
    path: String,

    /// Do not stand; print the id of each leader
    #[arg(long, env = "ZKLB_WATCH", value_parser = BoolishValueParser::new(), conflicts_with = "command")]
    watch: bool,

    /// The command and its arguments. It finds its term in ZKLB_FENCING_TOKEN
    #[arg(last = true, required_unless_present = "watch")]
    command: Vec<OsString>,

    #[command(flatten)]
    contender: ContenderFlags,
}

pub(crate) async fn run(Flags { path, watch, command, contender }: Flags) -> anyhow::Result<()> {
    if watch {
        return follow(Observer::open(contender.zookeeper.config(), &path)?).await;
    }
    let locks = contender.locks();
    let campaign = async {
        let election = Election::new(&locks, &path)?;
        match contender.timeout {
            None => election.campaign(locks.id()).await.map(Some),
            Some(timeout) => election.campaign_timeout(locks.id(), timeout).await,
        }
    };
    wrapper::run(
        &locks,
        &format!("the leadership of {path:?}"),
        campaign,
        Leadership::guard,
        &command,
    )
    .await
}

async fn follow(observer: Observer) -> anyhow::Result<()> {
    let mut leaders = pin!(observer.leaders().take_until(signals::stop()?));
    while let Some(leader) = leaders.try_next().await? {
        match leader {
            Some(leader) => say(tame(&leader.value, &[]))?,
            None => warn!("there is no leader"),
        }
    }
    Ok(())
}
