//! `zklb protect`: ACLs for znodes that were made without them, or with others.

use anyhow::{anyhow, ensure};
use zklb_log::plural;
use zklb_registry::{NodePath, Registry};

use crate::config::zookeeper::ServiceConfig;
use crate::process::exit::BAD_COMMAND_LINE;
use crate::process::terminal::print_line;

#[derive(Debug, clap::Args)]
#[command(
    after_help = "Each znode gets every right for --zk-user, and --zk-acl for others. So does a parent \
    that is open to anyone. Give every writer its credentials first."
)]
pub(crate) struct Flags {
    /// The paths of locks or elections, to protect in place of the service
    #[arg(value_parser = below_root)]
    paths: Vec<NodePath>,

    #[command(flatten)]
    service: ServiceConfig,
}

fn below_root(text: &str) -> anyhow::Result<NodePath> {
    let path: NodePath = text.parse()?;
    ensure!(path.parent().is_some(), "name a path below the root, such as /locks");
    Ok(path)
}

pub(crate) async fn run(Flags { paths, service }: Flags) -> anyhow::Result<()> {
    if !service.zookeeper.has_user() {
        return Err(anyhow!("give --zk-user, to say who has the rights").context(BAD_COMMAND_LINE));
    }
    let registry = Registry::open(service.load()?);
    let report = |done: Vec<(NodePath, usize)>| {
        done.iter().try_for_each(|(path, count)| match count {
            0 => print_line(format_args!("created {path}, which did not exist")),
            _ => print_line(format_args!("protected {path} ({})", plural(*count, "znode"))),
        })
    };
    let outcome = async {
        if paths.is_empty() {
            report(registry.protect().await?)?;
        }
        for path in &paths {
            report(registry.protect_path(path).await?)?;
        }
        Ok(())
    };
    let outcome = outcome.await;
    registry.close().await;
    outcome
}
