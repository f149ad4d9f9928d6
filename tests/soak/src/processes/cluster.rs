//! The processes of a run and the proxies between them, into which faults are injected.

mod quorum_relay;
mod snapshot;

use std::collections::BTreeMap;
use std::future::pending;
use std::io;
use std::path::Path;
use std::process::Command;
use std::thread;

use anyhow::{Context, bail};
use rustix::process::{Pid, kill_process};
use tokio::runtime::{self, Handle};
use zklb_localzk::{Ensemble, Node, free_port};
use zklb_testkit::{Backup, Fault as ProxyFault, Pki, Process, Proxy, Signal, reconfigure};
use zklb_zk::{Config, ZooKeeper};

use crate::members::{Member, Role, SESSION_TIMEOUT};
use crate::processes::agent::Agent;
use crate::processes::workers::{Address, Spec};
use crate::schedule::{Cut, Fault, Kind, SessionLimits};

pub(crate) struct Cluster {
    workers: BTreeMap<Member, Worker>,
    agents: BTreeMap<Member, Agent>,
    addresses: Vec<Address>,
    /// The listener's port.
    listener: u16,
    http2_listeners: [u16; 2],
    /// The proxy between each framed server and its clients.
    fronts: BTreeMap<Member, Proxy>,
    /// The proxy on the way from each member to each ZooKeeper node.
    routes: Vec<([Member; 2], Proxy)>,
    observer: ZooKeeper,
    ensemble: Ensemble,
    backup: Option<Backup>,
    pki: Option<Pki>,
}

/// A worker's process. When this is dropped, the process is killed and its log is saved.
struct Worker {
    spec: Spec,
    process: Process,
}

impl Worker {
    fn start(spec: Spec) -> anyhow::Result<Self> {
        // This link still works after a rebuild has replaced the executable.
        let mut command = Command::new("/proc/self/exe");
        let process = Process::spawn(command.arg("--worker").arg(serde_json::to_string(&spec)?));
        Ok(Self { spec, process })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.spec.save_log(&self.process);
    }
}

impl Cluster {
    /// Starts the ensemble, and no worker yet.
    pub(crate) async fn build(secure: bool) -> anyhow::Result<Self> {
        let mut routes = Vec::<([Member; 2], Proxy)>::new();
        let mut failure = Ok(());
        let ensemble = Ensemble::start_routed(Role::Node.count(), |index, port| {
            // The calls for one node come in the order of its peers, which is how `to` is known.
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
        for worker in Role::WORKERS.into_iter().flat_map(Role::members) {
            let nodes = Role::Node.members().zip(ensemble.nodes());
            routes.extend(nodes.map(|(to, node)| ([worker, to], Proxy::start(node.port()))));
        }
        let mut addresses = Vec::new();
        let mut fronts = BTreeMap::new();
        let sessions_path = dedicated_runtime()?;
        for server in Role::Server.members().chain(Role::HaServer.members()) {
            let port = free_port()?;
            let _entered = sessions_path.enter();
            let proxy = Proxy::start(port);
            addresses.push(Address { server, port, advertised: proxy.port() });
            fronts.insert(server, proxy);
        }
        for server in Role::Program.members().chain(Role::Http2Program.members()) {
            let port = free_port()?;
            let advertised = if server.is_forwarded() { free_port()? } else { port };
            addresses.push(Address { server, port, advertised });
        }
        // A restored ensemble may refuse a client until that gives its session up, which the timeout bounds.
        let config =
            Config::new(ensemble.connect_string().parse()?).session_timeout(SESSION_TIMEOUT);
        Ok(Self {
            workers: BTreeMap::new(),
            agents: BTreeMap::new(),
            addresses,
            listener: free_port()?,
            http2_listeners: [free_port()?, free_port()?],
            fronts,
            routes,
            observer: ZooKeeper::open(config),
            ensemble,
            backup: None,
            pki: secure.then(Pki::default),
        })
    }

    pub(crate) fn start_worker(&mut self, member: Member, folder: &Path) -> anyhow::Result<()> {
        let routes = self.routes.iter().filter(|([from, _], _)| *from == member);
        let spec = Spec {
            member,
            folder: folder.into(),
            ensemble: Vec::from_iter(routes.map(|(_, proxy)| proxy.address())).join(","),
            addresses: self.addresses.clone(),
            listener: self.listener,
            http2_listeners: self.http2_listeners,
            pki: self.pki.as_ref().map(|pki| pki.path("")),
        };
        if member.0 == Role::Agent {
            self.agents.insert(member, Agent::start(spec)?);
        } else {
            self.workers.insert(member, Worker::start(spec)?);
        }
        Ok(())
    }

    /// Waits until the agents are ready, and drains and undrains a program of each HTTP/2 service. A service's first
    /// drain may create znodes, which would look like a leak if it came late in the run.
    pub(crate) async fn prepare_agents(&mut self) -> anyhow::Result<()> {
        for agent in self.agents.values_mut() {
            agent.ready().await?;
        }
        for program in Role::Http2Program.members().step_by(2) {
            self.order("drain", program).await?;
            self.order("undrain", program).await?;
        }
        Ok(())
    }

    /// Tells the clients to stop, and waits until their last requests have ended.
    pub(crate) async fn stop_clients(&mut self) {
        for worker in self.workers.values_mut().filter(|it| it.spec.member.0.sessions() > 0) {
            worker.process.exit().await;
        }
    }

    pub(crate) async fn inject(&mut self, Fault { kind, target }: Fault) -> anyhow::Result<()> {
        match kind {
            Kind::Kill if target.0 == Role::Node => self.node(target).kill(),
            Kind::Kill => self.signal(target, Signal::KILL)?,
            Kind::Stop => self.signal(target, Signal::TERM)?,
            Kind::Freeze => self.signal(target, Signal::STOP)?,
            Kind::Isolate(cut) => self.isolate(target, cut.into()),
            Kind::Sever(cut) => self.fronts[&target].set(cut.into()),
            Kind::Reconfigure(limits) => {
                self.node(target).kill();
                reconfigure(self.node(target), &settings_for(limits));
            }
            Kind::Upgrade => self.agent(target)?.begin_upgrade()?,
            Kind::Reload => self.agent(target)?.begin_reload()?,
            Kind::Drain => self.order("drain", target).await?,
            Kind::BackUp => self.backup = Some(Backup::of(&self.ensemble)),
            Kind::Restore => {
                self.backup.take().context("no copy to restore")?.restore(&mut self.ensemble)
            }
        }
        Ok(())
    }

    pub(crate) async fn heal(&mut self, Fault { kind, target }: Fault) -> anyhow::Result<()> {
        match kind {
            Kind::Kill if target.0 == Role::Node => self.node(target).spawn()?,
            Kind::Kill | Kind::Stop => {
                let worker = self.workers.get_mut(&target).context("no such worker")?;
                while worker.process.is_running() {
                    tokio::time::sleep(std::time::Duration::from_millis(10)).await;
                }
                *worker = Worker::start(worker.spec.clone())?;
            }
            Kind::Freeze => self.signal(target, Signal::CONT)?,
            Kind::Isolate(_) => self.isolate(target, ProxyFault::None),
            Kind::Sever(_) => self.fronts[&target].set(ProxyFault::None),
            Kind::Reconfigure(_) => {
                self.node(target).spawn()?;
                // A rolling restart goes on to the next node only once this one serves.
                if self.ensemble.nodes().iter().all(|node| node.pid().is_some()) {
                    self.node(target).ready().await?;
                }
            }
            Kind::Upgrade => self.agent(target)?.finish_upgrade().await?,
            Kind::Reload => self.agent(target)?.finish_reload().await?,
            Kind::Drain => self.order("undrain", target).await?,
            Kind::BackUp => {}
            // Do not wait for the nodes to serve. The checks attribute everything before the `Healed` event to the data
            // from before the restore.
            Kind::Restore => self.ensemble.nodes_mut().iter_mut().try_for_each(Node::spawn)?,
        }
        Ok(())
    }

    /// Fails if a process has ended that was not meant to.
    pub(crate) fn check_all_running(&mut self) -> anyhow::Result<()> {
        self.ensemble.nodes_mut().iter_mut().try_for_each(Node::check)?;
        for (member, worker) in &mut self.workers {
            if !worker.process.is_running() {
                bail!("{member} has exited");
            }
        }
        self.agents.values_mut().try_for_each(Agent::check_running)
    }

    fn agent(&mut self, member: Member) -> anyhow::Result<&mut Agent> {
        self.agents.get_mut(&member).context("no such agent")
    }

    /// Runs `zklb drain` or `zklb undrain` for an HTTP/2 program.
    async fn order(&self, verb: &str, program: Member) -> anyhow::Result<()> {
        self.agents.values().next().context("no agent")?.order(verb, program).await
    }

    fn node(&mut self, node: Member) -> &mut Node {
        &mut self.ensemble.nodes_mut()[node.1]
    }

    fn signal(&mut self, member: Member, signal: Signal) -> anyhow::Result<()> {
        let pid = match self.workers.get(&member) {
            Some(worker) => Some(worker.process.pid()),
            None => self.node(member).pid().and_then(|pid| Pid::from_raw(pid.cast_signed())),
        };
        Ok(kill_process(pid.with_context(|| format!("{member} does not run"))?, signal)?)
    }

    /// Sets `fault` on the links between `member` and the nodes. An isolated node keeps its clients, which is the
    /// harder case for them.
    fn isolate(&self, member: Member, fault: ProxyFault) {
        for ([from, to], proxy) in &self.routes {
            if *from == member || (*to == member && from.0 == Role::Node) {
                proxy.set(fault);
            }
        }
    }
}

/// A runtime with a thread of its own. The runner's runtime blocks while it kills and copies, and is swamped by
/// reconnects while a node is down, so sessions that were relayed there would miss their heartbeats.
fn dedicated_runtime() -> io::Result<Handle> {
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

impl From<Cut> for ProxyFault {
    fn from(cut: Cut) -> Self {
        match cut {
            Cut::Both => Self::BlackHole,
            Cut::Requests => Self::LoseRequests,
            Cut::Replies => Self::LoseReplies,
            Cut::Reset => Self::Reset,
        }
    }
}
