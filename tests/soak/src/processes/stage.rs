//! The processes and the proxies between them, to strike and to count.

mod census;
mod quorum_relay;

use std::collections::BTreeMap;
use std::fs::File;
use std::future::pending;
use std::io::{self, Write};
use std::path::Path;
use std::process::Command;
use std::thread;

use anyhow::{Context, bail};
use rustix::process::{Pid, kill_process};
use tokio::runtime::{self, Handle};
use zklb_localzk::{Ensemble, Node, free_port};
use zklb_testkit::{Backup, Fault as Misbehaviour, Pki, Process, Proxy, Signal, reconfigure};
use zklb_zk::{Config, ZooKeeper};

use crate::cast::{Member, Role, SESSION_TIMEOUT};
use crate::processes::actors::{Address, Part};
use crate::schedule::{Fault, Harm, SessionLimits, Way};

pub(crate) struct Stage {
    actors: BTreeMap<Member, Actor>,
    addresses: Vec<Address>,
    /// The listener's port.
    listener: u16,
    /// In front of each server.
    fronts: BTreeMap<Member, Proxy>,
    /// Each leads from a member to a node.
    routes: Vec<([Member; 2], Proxy)>,
    observer: ZooKeeper,
    ensemble: Ensemble,
    backup: Option<Backup>,
    pki: Option<Pki>,
}

/// Killed when dropped, and its log is then added to those of its predecessors.
struct Actor {
    part: Part,
    process: Process,
}

impl Actor {
    fn start(part: Part) -> anyhow::Result<Self> {
        // Unlike the path of the executable, this outlasts a rebuild.
        let mut command = Command::new("/proc/self/exe");
        let process = Process::spawn(command.arg("--act").arg(serde_json::to_string(&part)?));
        Ok(Self { part, process })
    }
}

impl Drop for Actor {
    fn drop(&mut self) {
        let path = self.part.folder.join(format!("{}.log", self.part.member));
        if let Ok(mut log) = File::options().create(true).append(true).open(path) {
            let _ = log.write_all(self.process.stderr().as_bytes());
        }
    }
}

impl Stage {
    /// Starts the ensemble, and no actor yet.
    pub(crate) async fn build(secure: bool) -> anyhow::Result<Self> {
        let mut routes = Vec::<([Member; 2], Proxy)>::new();
        let mut failure = Ok(());
        let ensemble = Ensemble::start_routed(Role::Node.count(), |index, port| {
            // A node is asked about its peers in order.
            let from = Member(Role::Node, index);
            let earlier = routes.iter().filter(|([it, _], _)| *it == from).count();
            let to = Member(Role::Node, earlier + usize::from(earlier >= index));
            let port = quorum_relay::start(port).unwrap_or_else(|error| {
                failure = Err(error);
                port
            });
            routes.push_mut(([from, to], Proxy::start(port))).1.port()
        })
        .await?;
        failure.context("cannot relay between the nodes")?;
        for actor in Role::ACTORS.into_iter().flat_map(Role::members) {
            let nodes = Role::Node.members().zip(ensemble.nodes());
            routes.extend(nodes.map(|(to, node)| ([actor, to], Proxy::start(node.port()))));
        }
        let mut addresses = Vec::new();
        let mut fronts = BTreeMap::new();
        let sessions_path = runtime_apart()?;
        for server in Role::Server.members().chain(Role::HaServer.members()) {
            let port = free_port()?;
            let _apart = sessions_path.enter();
            let proxy = Proxy::start(port);
            addresses.push(Address { server, port, advertised: proxy.port() });
            fronts.insert(server, proxy);
        }
        for server in Role::Program.members() {
            let port = free_port()?;
            let advertised = if server.is_forwarded() { free_port()? } else { port };
            addresses.push(Address { server, port, advertised });
        }
        // A restored ensemble may refuse a client until that gives its session up, which the timeout bounds.
        let config =
            Config::new(ensemble.connect_string().parse()?).session_timeout(SESSION_TIMEOUT);
        Ok(Self {
            actors: BTreeMap::new(),
            addresses,
            listener: free_port()?,
            fronts,
            routes,
            observer: ZooKeeper::open(config),
            ensemble,
            backup: None,
            pki: secure.then(Pki::default),
        })
    }

    pub(crate) fn enter(&mut self, member: Member, folder: &Path) -> anyhow::Result<()> {
        let routes = self.routes.iter().filter(|([from, _], _)| *from == member);
        let part = Part {
            member,
            folder: folder.into(),
            ensemble: Vec::from_iter(routes.map(|(_, proxy)| proxy.address())).join(","),
            addresses: self.addresses.clone(),
            listener: self.listener,
            pki: self.pki.as_ref().map(|pki| pki.path("")),
        };
        self.actors.insert(member, Actor::start(part)?);
        Ok(())
    }

    /// Lets the clients see their last requests through.
    pub(crate) async fn dismiss_clients(&mut self) {
        for actor in self.actors.values_mut().filter(|it| it.part.member.0.sessions() > 0) {
            actor.process.exit().await;
        }
    }

    pub(crate) fn strike(&mut self, Fault { harm, victim }: Fault) -> anyhow::Result<()> {
        match harm {
            Harm::Kill if victim.0 == Role::Node => self.node(victim).kill(),
            Harm::Kill => self.signal(victim, Signal::KILL)?,
            Harm::Stop => self.signal(victim, Signal::TERM)?,
            Harm::Freeze => self.signal(victim, Signal::STOP)?,
            Harm::Isolate(way) => self.isolate(victim, way.into()),
            Harm::Sever(way) => self.fronts[&victim].set(way.into()),
            Harm::Reconfigure(limits) => {
                self.node(victim).kill();
                reconfigure(self.node(victim), &settings_for(limits));
            }
            Harm::BackUp => self.backup = Some(Backup::of(&self.ensemble)),
            Harm::Restore => {
                self.backup.take().context("no copy to restore")?.restore(&mut self.ensemble)
            }
        }
        Ok(())
    }

    pub(crate) async fn heal(&mut self, Fault { harm, victim }: Fault) -> anyhow::Result<()> {
        match harm {
            Harm::Kill if victim.0 == Role::Node => self.node(victim).spawn()?,
            Harm::Kill | Harm::Stop => {
                let actor = self.actors.get_mut(&victim).context("no such actor")?;
                while actor.process.is_running() {
                    tokio::time::sleep(std::time::Duration::from_millis(10)).await;
                }
                *actor = Actor::start(actor.part.clone())?;
            }
            Harm::Freeze => self.signal(victim, Signal::CONT)?,
            Harm::Isolate(_) => self.isolate(victim, Misbehaviour::None),
            Harm::Sever(_) => self.fronts[&victim].set(Misbehaviour::None),
            Harm::Reconfigure(_) => {
                self.node(victim).spawn()?;
                // A rolling restart goes on to the next node only once this one serves.
                if self.ensemble.nodes().iter().all(|node| node.pid().is_some()) {
                    self.node(victim).ready().await?;
                }
            }
            Harm::BackUp => {}
            // This must not wait for them to serve: the checks take all that precedes the healing for the old data's.
            Harm::Restore => self.ensemble.nodes_mut().iter_mut().try_for_each(Node::spawn)?,
        }
        Ok(())
    }

    /// Fails if a process has ended that was not meant to.
    pub(crate) fn call_the_roll(&mut self) -> anyhow::Result<()> {
        self.ensemble.nodes_mut().iter_mut().try_for_each(Node::check)?;
        for (member, actor) in &mut self.actors {
            if !actor.process.is_running() {
                bail!("{member} has exited");
            }
        }
        Ok(())
    }

    fn node(&mut self, node: Member) -> &mut Node {
        &mut self.ensemble.nodes_mut()[node.1]
    }

    fn signal(&mut self, member: Member, signal: Signal) -> anyhow::Result<()> {
        let pid = match self.actors.get(&member) {
            Some(actor) => Some(actor.process.pid()),
            None => self.node(member).pid().and_then(|pid| Pid::from_raw(pid.cast_signed())),
        };
        Ok(kill_process(pid.with_context(|| format!("{member} does not run"))?, signal)?)
    }

    /// An isolated node keeps its clients, which is the harder case for them.
    fn isolate(&self, member: Member, fault: Misbehaviour) {
        for ([from, to], proxy) in &self.routes {
            if *from == member || (*to == member && from.0 == Role::Node) {
                proxy.set(fault);
            }
        }
    }
}

/// A runtime with a thread of its own. The conductor's blocks while it kills and copies, and is swamped by
/// reconnects while a node is down. Sessions that were relayed there would miss their heartbeats.
fn runtime_apart() -> io::Result<Handle> {
    let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    thread::spawn(move || runtime.block_on(pending::<()>()));
    Ok(handle)
}

/// Lines for `zoo.cfg`, in which -1 stands for the default of two ticks.
fn settings_for(limits: SessionLimits) -> String {
    let granted = limits.granted().as_millis();
    match limits {
        SessionLimits::Usual => "minSessionTimeout=-1\nmaxSessionTimeout=60000".into(),
        SessionLimits::Lower => format!("minSessionTimeout=-1\nmaxSessionTimeout={granted}"),
        SessionLimits::Higher => format!("minSessionTimeout={granted}\nmaxSessionTimeout=60000"),
    }
}

impl From<Way> for Misbehaviour {
    fn from(way: Way) -> Self {
        match way {
            Way::Both => Self::BlackHole,
            Way::Requests => Self::LoseRequests,
            Way::Replies => Self::LoseReplies,
            Way::Reset => Self::Reset,
        }
    }
}
