//! Stock servers that join and restart as they would in a deploy.

use std::array;

use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use zklb_localzk::free_port;

use super::clients::Clients;
use super::servers::StockServer;
use crate::product::cluster::Cluster;
use crate::product::work_server::WorkServer;
use crate::system::process::Process;
use crate::tools::program::Program;
use crate::wait::eventually_eq;

const MOST: usize = 4;

/// Up to four server programs, each perhaps with a forwarder or an observer. Their ports are fixed from the start, so
/// that a balancer can list those that have yet to join.
pub struct Fleet<'a> {
    cluster: &'a Cluster,
    server: StockServer,
    sidecar: Sidecar,
    program_ports: [u16; MOST],
    forwarder_ports: [u16; MOST],
    admin_ports: [u16; MOST],
    members: Vec<Member>,
}

/// What runs with each program, and its flags.
enum Sidecar {
    None,
    Forwarder(String),
    Observer(String),
}

struct Member {
    forwarder: Option<WorkServer>,
    observer: Option<Process>,
    program: Program,
}

impl<'a> Fleet<'a> {
    /// Starts `count` programs, and if there are `forwarder_flags` a forwarder for each. In those, `ADMIN` stands for
    /// a port of each forwarder's own.
    pub async fn start(
        cluster: &'a Cluster,
        server: StockServer,
        count: usize,
        forwarder_flags: Option<&str>,
    ) -> Self {
        let sidecar = forwarder_flags.map_or(Sidecar::None, |it| Sidecar::Forwarder(it.into()));
        Self::with(cluster, server, count, sidecar).await
    }

    /// Starts `count` programs, each with an observer that has `flags`.
    pub async fn observed(
        cluster: &'a Cluster,
        server: StockServer,
        count: usize,
        flags: &str,
    ) -> Self {
        Self::with(cluster, server, count, Sidecar::Observer(flags.into())).await
    }

    async fn with(
        cluster: &'a Cluster,
        server: StockServer,
        count: usize,
        sidecar: Sidecar,
    ) -> Self {
        let ports = || array::from_fn(|_| free_port().unwrap());
        let mut fleet = Self {
            cluster,
            server,
            sidecar,
            program_ports: ports(),
            forwarder_ports: ports(),
            admin_ports: ports(),
            members: Vec::new(),
        };
        for _ in 0..count {
            fleet.add().await;
        }
        fleet
    }

    /// The ports of the programs that have joined.
    pub fn ports(&self) -> &[u16] {
        &self.program_ports[..self.members.len()]
    }

    /// Where each takes connections, whether or not it has joined.
    pub fn front_ports(&self) -> [u16; MOST] {
        match self.sidecar {
            Sidecar::Forwarder(_) => self.forwarder_ports,
            _ => self.program_ports,
        }
    }

    /// The forwarder of the program at `index`.
    pub fn forwarder(&mut self, index: usize) -> &mut WorkServer {
        self.members[index].forwarder.as_mut().unwrap()
    }

    /// Starts one more.
    pub async fn add(&mut self) {
        let member = self.start_member(self.members.len()).await;
        self.members.push(member);
    }

    /// Stops a sidecar and then its program, each by SIGTERM. Starts both again once `clients` are elsewhere.
    pub async fn restart(&mut self, index: usize, clients: &Clients) {
        let Member { forwarder, observer, program } = &mut self.members[index];
        if let Some(sidecar) = forwarder.as_mut().map(|it| &mut it.process).or(observer.as_mut()) {
            sidecar.signal(Signal::TERM);
            assert!(sidecar.exit().await.success());
        }
        program.signal(Signal::TERM);
        program.exit().await;
        let left = async || clients.counts(&[program.port])[0];
        eventually_eq("the clients of a stopped server", 0, left).await;
        self.members[index] = self.start_member(index).await;
    }

    /// Stops the program on `port` by SIGTERM, and leaves its sidecar alone.
    pub async fn stop_program(&mut self, port: u16) {
        let program = self.program(port);
        program.signal(Signal::TERM);
        program.exit().await;
    }

    /// Starts the program on `port` again.
    pub async fn start_program(&mut self, port: u16) {
        *self.program(port) = self.server.start(port).await;
    }

    fn program(&mut self, port: u16) -> &mut Program {
        self.members.iter_mut().map(|it| &mut it.program).find(|it| it.port == port).unwrap()
    }

    async fn start_member(&self, index: usize) -> Member {
        let program = self.server.start(self.program_ports[index]).await;
        let mut member = Member { forwarder: None, observer: None, program };
        let port = member.program.port;
        match &self.sidecar {
            Sidecar::None => {}
            Sidecar::Observer(flags) => {
                member.observer = Some(self.cluster.observe(port, flags).await)
            }
            Sidecar::Forwarder(flags) => {
                let flags = flags.replace("ADMIN", &self.admin_ports[index].to_string());
                let flags = format!("--forward {port} {flags}");
                let forwarder = self.cluster.server_on(self.forwarder_ports[index], &flags).await;
                forwarder.logs("registered as").await;
                member.forwarder = Some(forwarder);
            }
        }
        member
    }

    /// Starts HAProxy in front, with the algorithm `balance`, and with `options` for each server.
    ///
    /// HAProxy takes a server to be up until it has checked it, and would send clients to those that have yet to
    /// join. So this waits for its first check of each.
    pub async fn haproxy(&self, balance: &str, options: &str) -> Program {
        let settings = format!(
            "balance {balance}\nretries 3\noption redispatch 1\ndefault-server check inter 500ms"
        );
        self.haproxy_with(&settings, options).await
    }

    /// Starts HAProxy in front, to act as a Service of Kubernetes does. It goes by a probe of `/readyz` every 2 s,
    /// takes a server out after three misses, and never retries. The forwarders need `--admin ADMIN`.
    pub async fn haproxy_by_readiness(&self) -> Program {
        let settings = "balance random(1)\nretries 0\noption httpchk GET /readyz\ndefault-server check inter 2s fall 3 rise 1";
        self.haproxy_with(settings, "port ADMIN").await
    }

    async fn haproxy_with(&self, settings: &str, options: &str) -> Program {
        let stats = free_port().unwrap();
        let server = |(port, admin): (u16, u16)| {
            format!(
                "\nserver s{port} 127.0.0.1:{port} {}",
                options.replace("ADMIN", &admin.to_string())
            )
        };
        let config = format!(
            "global
               stats socket 127.0.0.1:{stats}
             listen fleet
               mode tcp
               bind 127.0.0.1:PORT
               maxconn 1000
               timeout connect 5s
               timeout client 1h
               timeout server 1h
               {settings}{}",
            String::from_iter(self.front_ports().into_iter().zip(self.admin_ports).map(server))
        );
        let haproxy =
            Program::start(free_port().unwrap(), "/usr/sbin/haproxy -f config", &config).await;
        let expected: [_; MOST] =
            array::from_fn(|index| if index < self.members.len() { "UP" } else { "DOWN" });
        eventually_eq("HAProxy's first checks", expected, async || statuses(stats).await).await;
        haproxy
    }
}

/// The status of each server that HAProxy has checked, from its stats socket on `port`.
async fn statuses(port: u16) -> Vec<String> {
    let Ok(mut socket) = TcpStream::connect(("127.0.0.1", port)).await else { return Vec::new() };
    // The arguments select the servers of every proxy.
    socket.write_all(b"show stat -1 4 -1\n").await.unwrap();
    let mut table = String::new();
    socket.read_to_string(&mut table).await.unwrap();
    let mut rows = table.trim_end().lines().map(|line| Vec::from_iter(line.split(',')));
    let header = rows.next().unwrap();
    let column = |name| header.iter().position(|it| *it == name).unwrap();
    let checked = rows.filter(|row| !row[column("check_status")].ends_with("INI"));
    checked.map(|row| row[column("status")].into()).collect()
}
