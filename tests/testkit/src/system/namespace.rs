//! A machine of a test's own, whose names, routes and kernel settings it can change.

use std::net::Ipv4Addr;
use std::process::Command;
use std::{env, fs, thread};

use tempfile::TempDir;
use tokio::net::UdpSocket;
use tokio::sync::OnceCell;
use zklb_localzk::Ensemble;

use crate::product::cluster::Cluster;
use crate::system::host::Host;
use crate::system::process::{BUILT, Process, binary};

/// This variable is set for the second run of a test, which is inside the namespaces.
const INSIDE: &str = "TESTKIT_IN_NAMESPACE";
/// The interface that joins the hosts.
const BRIDGE: &str = "lan";

/// Network and mount namespaces, with nothing but loopback, an `/etc/hosts` and a name server that never answers.
///
/// It can have more [hosts](Self::host), on the network 10.0.0.0/24. The test's own process is then at 10.0.0.1.
pub struct Namespace {
    bridge: OnceCell<()>,
    _files: TempDir,
    _name_server: UdpSocket,
}

impl Namespace {
    /// Runs the calling test again inside new namespaces, where `test` is its body.
    pub async fn run(test: impl AsyncFnOnce(&Self)) {
        if env::var_os(INSIDE).is_some() {
            return test(&Self::set_up().await).await;
        }
        // This builds the binaries now, since there is no network inside.
        binary("zklb");
        let mut again = Command::new("unshare");
        again
            .args(["--map-root-user", "--net", "--mount", "--ipc"])
            .arg(env::current_exe().unwrap());
        again.args(["--exact", thread::current().name().unwrap()]).env(INSIDE, "1").env(BUILT, "1");
        let run = again.output().expect("unshare, of util-linux, is missing");
        let output = String::from_utf8_lossy(&[run.stdout, run.stderr].concat()).into_owned();
        assert!(run.status.success() && output.contains(" 1 passed"), "{output}");
    }

    async fn set_up() -> Self {
        let files = TempDir::new().unwrap();
        Process::run("ip link set lo up").await;
        for (name, text) in [
            ("hosts", ""),
            ("nsswitch.conf", "hosts: files dns\n"),
            ("resolv.conf", "nameserver 127.0.0.53\noptions timeout:3 attempts:1\n"),
        ] {
            let file = files.path().join(name);
            fs::write(&file, text).unwrap();
            Process::run(&format!("mount --bind {} /etc/{name}", file.display())).await;
        }
        let _name_server = UdpSocket::bind("127.0.0.53:53").await.unwrap();
        let namespace = Self { bridge: OnceCell::new(), _files: files, _name_server };
        namespace.set_hosts("");
        namespace
    }

    /// Starts a ZooKeeper that every host reaches at [`Host::ZK`].
    pub async fn cluster(&self) -> Cluster {
        self.bridge().await;
        let (ip, port) = Host::ZK.split_once(':').unwrap();
        let ensemble = Ensemble::start_at(ip.parse().unwrap(), port.parse().unwrap()).await;
        Cluster::on(ensemble.unwrap_or_else(|error| panic!("{error}")))
    }

    /// Adds a host at 10.0.0.`number`.
    pub async fn host(&self, number: u8) -> Host {
        let host = self.disconnected_host(number).await;
        host.connect().await;
        host
    }

    /// Adds a host that has only loopback until it is told to [connect](Host::connect).
    pub async fn disconnected_host(&self, number: u8) -> Host {
        Host::start(Ipv4Addr::new(10, 0, 0, number), self.bridge().await).await
    }

    async fn bridge(&self) -> &str {
        let create = async || {
            // A bridge with no MAC address of its own changes it as hosts join.
            let mac = "02:00:00:00:00:01";
            Process::run(&format!("ip link add name {BRIDGE} address {mac} up type bridge")).await;
            Process::run(&format!("ip address add 10.0.0.1/24 dev {BRIDGE}")).await;
        };
        self.bridge.get_or_init(create).await;
        BRIDGE
    }

    /// Makes these lines of `/etc/hosts` the only names, besides the machine's own. Other lookups time out.
    pub fn set_hosts(&self, lines: &str) {
        let own = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
        fs::write("/etc/hosts", format!("127.0.0.1 localhost {own}{lines}\n")).unwrap();
    }

    /// Drops every packet for `ip`, a loopback address, as if its machine had been unplugged.
    pub async fn unplug(&self, ip: &str) {
        Process::run("ip link add void type veth peer name beyond").await;
        Process::run("ip link set void up arp off").await;
        Process::run("ip link set beyond up").await;
        fs::write("/proc/sys/net/ipv4/conf/void/route_localnet", "1").unwrap();
        Process::run(&format!("ip route add {ip} dev void table local")).await;
    }
}
