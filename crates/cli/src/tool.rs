//! `zklb`: the operator's tool.

mod agent;
mod command;
mod completions;
mod config;
mod connections;
mod dashboard;
mod demo;
mod drain;
mod elect;
mod lock;
mod locks;
mod manual;
mod pause;
mod protect;
mod rollout;
mod status;
mod target;
mod wrapper;
mod zookeeper;

use clap::Subcommand;

/// A least-connections balancer for long-lived TCP sessions, coordinated by ZooKeeper
#[derive(Debug, clap::Args)]
#[command(name = "zklb", version, arg_required_else_help = true, help_template = overview())]
pub(crate) struct Flags {
    #[command(subcommand)]
    command: Command,
}

/// The headings of `zklb --help`, each with the first of the subcommands that stand under it.
const HEADINGS: [(&str, &str); 6] = [
    ("agent", "Running sidecars"),
    ("status", "Watching a service"),
    ("drain", "Changing a service"),
    ("lock", "Locks and elections"),
    ("demo", "Trying it out"),
    ("completions", "The shell"),
];

/// The template for `zklb --help`. clap itself would list all subcommands under one heading.
fn overview() -> String {
    let mut template = String::from("{about}\n\n{usage-heading} {usage}\n");
    let zklb = Command::augment_subcommands(clap::Command::new("zklb"));
    for subcommand in zklb.get_subcommands().filter(|it| !it.is_hide_set()) {
        let name = subcommand.get_name();
        if let Some((_, heading)) = HEADINGS.iter().find(|(first, _)| *first == name) {
            template += &format!("\n{heading}:\n");
        }
        template +=
            &format!("  {name:13}{}\n", subcommand.get_about().cloned().unwrap_or_default());
    }
    template + "\nOptions:\n{options}\n\n\"zklb COMMAND --help\" lists the flags of a command.\n"
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Runs the listeners, forwarders and observers of a file, in one process
    Agent(agent::Flags),
    /// Shows the services, their servers and their load
    Status(status::Flags),
    /// Lists the open streams of a listener, a forwarder or an agent, or closes one
    Connections(connections::Flags),
    /// Serves a live page of the services, with history
    Dashboard(dashboard::Flags),
    /// Makes a server admit nobody, and moves its connections where that is possible
    Drain(drain::Flags),
    /// Ends a drain, including a kept drain of a server that is not running
    Undrain(drain::ServerArgument),
    /// Deploys a service: drains each server in turn, runs a command for it, and waits until it is healthy
    Rollout(rollout::Flags),
    /// Holds a database's transactions while a command runs, such as a switchover
    Pause(pause::Flags),
    /// Shows and changes the settings that a service's servers and clients apply live
    #[command(subcommand)]
    Config(config::Command),
    /// Sets the ACLs of znodes that were made without credentials
    Protect(protect::Flags),
    /// Runs a command while holding a distributed lock
    Lock(lock::Flags),
    /// Shows who holds a lock, a semaphore or an election, and who waits
    Locks(locks::Flags),
    /// Runs a command while being the elected leader, or prints each leader
    Elect(elect::Flags),
    /// Shows sessions spreading over three servers and surviving the death of one
    Demo,
    /// Runs a real Apache ZooKeeper on loopback until Ctrl-C; its data is temporary
    Zookeeper(zookeeper::Flags),
    /// Prints a script for tab completion
    Completions(completions::Flags),
    #[command(hide = true)]
    ManualPages(manual::Flags),
    #[command(name = wrapper::EXEC, hide = true)]
    Exec(wrapper::Exec),
    #[command(name = wrapper::WATCHDOG, hide = true)]
    Watchdog(wrapper::Watchdog),
}

/// Runs the subcommand.
pub(crate) async fn run(flags: Flags) -> anyhow::Result<()> {
    match flags.command {
        Command::Demo => demo::run().await,
        Command::Zookeeper(flags) => zookeeper::run(flags).await,
        Command::Agent(flags) => agent::run(flags).await,
        Command::Status(flags) => status::run(flags).await,
        Command::Connections(flags) => connections::run(flags).await,
        Command::Dashboard(flags) => dashboard::run(flags).await,
        Command::Drain(flags) => drain::drain(flags).await,
        Command::Undrain(argument) => drain::undrain(argument).await,
        Command::Rollout(flags) => rollout::run(flags).await,
        Command::Pause(flags) => pause::run(flags).await,
        Command::Config(command) => config::run(command).await,
        Command::Protect(flags) => protect::run(flags).await,
        Command::Lock(flags) => lock::run(flags).await,
        Command::Locks(flags) => locks::run(flags).await,
        Command::Elect(flags) => elect::run(flags).await,
        Command::Completions(flags) => completions::run(flags),
        Command::ManualPages(flags) => manual::run(flags),
        Command::Exec(exec) => Err(exec.exec()),
        Command::Watchdog(watchdog) => watchdog.run().await,
    }
}
