//! The processes and the proxies between them, to strike and to count.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, bail};
use rustix::process::{Pid, kill_process};
use serde_json::Value;
use zklb_localzk::{Ensemble, Node, free_port};
use zklb_testkit::{Fault as Misbehaviour, Pki, Process, Proxy, Signal, procfs};
use zklb_zk::zookeeper_client::Client;
use zklb_zk::{Config, ZooKeeper};

use crate::cast::{Member, Role};
use crate::census::{Census, Footprint, Load};
use crate::history::Seconds;
use crate::processes::actors::{Address, Part};
use crate::schedule::{Fault, Harm, Way};

pub(crate) struct Stage {
    actors: BTreeMap<Member, Actor>,
    /// In front of each server.
    fronts: Vec<(Address, Proxy)>,
    /// Each leads from a member to a node.
    routes: Vec<([Member; 2], Proxy)>,
    observer: ZooKeeper,
    ensemble: Ensemble,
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
        let ensemble = Ensemble::start_routed(Role::Node.count(), |index, port| {
            // A node is asked about its peers in order.
            let from = Member(Role::Node, index);
            let earlier = routes.iter().filter(|([it, _], _)| *it == from).count();
            let to = Member(Role::Node, earlier + usize::from(earlier >= index));
            routes.push_mut(([from, to], Proxy::start(port))).1.port()
        })
        .await?;
        for actor in Role::ACTORS.into_iter().flat_map(Role::members) {
            let nodes = Role::Node.members().zip(ensemble.nodes());
            routes.extend(nodes.map(|(to, node)| ([actor, to], Proxy::start(node.port()))));
        }
        let mut fronts = Vec::new();
        for server in Role::Server.members().chain(Role::HaServer.members()) {
            let port = free_port()?;
            let proxy = Proxy::start(port);
            fronts.push((Address { server, port, advertised: proxy.port() }, proxy));
        }
        let observer = ZooKeeper::open(Config::new(ensemble.connect_string().parse()?));
        let pki = secure.then(Pki::default);
        Ok(Self { actors: BTreeMap::new(), fronts, routes, observer, ensemble, pki })
    }

    pub(crate) fn enter(&mut self, member: Member, folder: &Path) -> anyhow::Result<()> {
        let routes = self.routes.iter().filter(|([from, _], _)| *from == member);
        let part = Part {
            member,
            folder: folder.into(),
            ensemble: Vec::from_iter(routes.map(|(_, proxy)| proxy.address())).join(","),
            addresses: self.fronts.iter().map(|(address, _)| *address).collect(),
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
            Harm::Sever(way) => self.sever(victim, way.into()),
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
            Harm::Sever(_) => self.sever(victim, Misbehaviour::None),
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

    /// Fails while any node does not serve.
    pub(crate) async fn census(&self, after: Seconds) -> anyhow::Result<Census> {
        let (mut znodes, mut ephemerals, mut watches) = (0, 0, 0);
        for node in self.ensemble.nodes() {
            let metrics = node.ask("mntr").await?;
            let metric = |name| -> anyhow::Result<usize> {
                let value = metrics.lines().find_map(|line| line.strip_prefix(name));
                Ok(value.context("a node does not serve")?.parse()?)
            };
            (znodes, ephemerals) = (metric("zk_znode_count\t")?, metric("zk_ephemerals_count\t")?);
            watches += metric("zk_watch_count\t")?;
        }
        let zk = self.observer.current().context("no session with ZooKeeper")?;
        let mut records = records_of(&zk, Role::Server).await?;
        records.extend(records_of(&zk, Role::HaServer).await?);
        let load = |(address, _): &(Address, _)| {
            let own = records.iter().filter(|record| record["port"] == address.advertised);
            let counts = own.filter_map(|record| record["zklb"]["connections"].as_u64());
            Load {
                server: address.server,
                connections: procfs::established(address.port) as usize,
                published: counts.map(|count| count as usize).collect(),
            }
        };
        let footprint = |actor: &Actor| Footprint {
            actor: actor.part.member,
            resident_kib: procfs::resident(&actor.process) / 1024,
            descriptors: procfs::descriptors(&actor.process),
        };
        let lasting = self.actors.values().filter(|actor| !actor.part.member.is_mortal());
        let (loads, footprints) =
            (self.fronts.iter().map(load).collect(), lasting.map(footprint).collect());
        Ok(Census {
            after,
            loads,
            footprints,
            ephemerals,
            persistents: znodes - ephemerals,
            watches,
        })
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

    fn sever(&self, server: Member, fault: Misbehaviour) {
        let fronts = self.fronts.iter().filter(|(address, _)| address.server == server);
        fronts.for_each(|(_, proxy)| proxy.set(fault));
    }
}

/// As plain JSON, read without our own directory.
async fn records_of(zk: &Client, role: Role) -> anyhow::Result<Vec<Value>> {
    let (folder, mut records) = (format!("/services/{}", role.service()), Vec::new());
    for child in zk.list_children(&folder).await? {
        let (data, _) = zk.get_data(&format!("{folder}/{child}")).await?;
        records.push(serde_json::from_slice(&data)?);
    }
    Ok(records)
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
