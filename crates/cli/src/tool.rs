//! `zklb`: the operator's tool.

mod agent;
mod completions;
mod config;
mod connections;
mod dashboard;
mod demo;
mod drain;
mod elect;
mod lock;
mod locks;
mod protect;
mod status;
mod target;
mod wrapper;
mod zookeeper;

/// A least-connections balancer for long-lived TCP sessions, coordinated by ZooKeeper
#[derive(Debug, clap::Args)]
#[command(name = "zklb", version, arg_required_else_help = true)]
pub struct Flags {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Shows sessions spreading over three servers and surviving the death of one
    Demo,
    /// Runs a real Apache ZooKeeper on loopback until Ctrl-C; its data is temporary
    Zookeeper(zookeeper::Flags),
    /// Runs the listeners, forwarders and observers of a file, in one process
    Agent(agent::Flags),
    /// Shows the services, their servers and their load
    Status(status::Flags),
    /// Lists the open streams of a listener, a forwarder or an agent, or closes one
    Connections(connections::Flags),
    /// Serves a live page of the services, with history
    Dashboard(dashboard::Flags),
    /// Makes a server admit nobody and move its sessions to the others; plain streams stay unless the server sheds them
    Drain(drain::Flags),
    /// Ends a drain, and a kept one also while its server is away
    Undrain(drain::Which),
    /// Shows and changes the settings that a service's servers and clients apply live
    #[command(subcommand)]
    Config(config::Command),
    /// Sets the ACLs of a service's znodes, or a lock's, that were made without credentials
    Protect(protect::Flags),
    /// Runs a command while holding a distributed lock
    Lock(lock::Flags),
    /// Shows who holds a lock, a semaphore or an election, and who waits
    Locks(locks::Flags),
    /// Runs a command while being the elected leader, or prints each leader
    Elect(elect::Flags),
    /// Prints a script for tab completion
    Completions(completions::Flags),
    #[command(name = wrapper::EXEC, hide = true)]
    Exec(wrapper::Exec),
    #[command(name = wrapper::WATCHDOG, hide = true)]
    Watchdog(wrapper::Watchdog),
}

/// Runs the subcommand.
pub async fn run(flags: Flags) -> anyhow::Result<()> {
    match flags.command {
        Command::Demo => demo::run().await,
        Command::Zookeeper(flags) => zookeeper::run(flags).await,
        Command::Agent(flags) => agent::run(flags).await,
        Command::Status(flags) => status::run(flags).await,
        Command::Connections(flags) => connections::run(flags).await,
        Command::Dashboard(flags) => dashboard::run(flags).await,
        Command::Drain(flags) => drain::drain(flags).await,
        Command::Undrain(which) => drain::undrain(which).await,
        Command::Config(command) => config::run(command).await,
        Command::Protect(flags) => protect::run(flags).await,
        Command::Lock(flags) => lock::run(flags).await,
        Command::Locks(flags) => locks::run(flags).await,
        Command::Elect(flags) => elect::run(flags).await,
        Command::Completions(flags) => completions::run(flags),
        Command::Exec(exec) => Err(exec.exec()),
        Command::Watchdog(watchdog) => watchdog.run().await,
    }
}
