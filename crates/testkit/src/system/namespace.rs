//! A machine of a test's own, whose names, routes and kernel settings it can change.

use std::process::Command;
use std::{env, fs, thread};

use tempfile::TempDir;
use tokio::net::UdpSocket;

use crate::system::process::{BUILT, Process, binary};

/// Set for the run of a test that is inside.
const INSIDE: &str = "TESTKIT_IN_NAMESPACE";

/// Network and mount namespaces, with nothing but loopback, an `/etc/hosts` and a name server that never answers.
pub struct Namespace {
    _files: TempDir,
    _name_server: UdpSocket,
}

impl Namespace {
    /// Runs the calling test again inside new namespaces, where `test` is its body.
    pub async fn run(test: impl AsyncFnOnce(&Self)) {
        if env::var_os(INSIDE).is_some() {
            return test(&Self::furnish().await).await;
        }
        // The binaries are built out here.
        binary("zklb");
        let mut again = Command::new("unshare");
        again.args(["--map-root-user", "--net", "--mount"]).arg(env::current_exe().unwrap());
        again.args(["--exact", thread::current().name().unwrap()]).env(INSIDE, "1").env(BUILT, "1");
        let run = again.output().expect("unshare, of util-linux, is missing");
        let output = String::from_utf8_lossy(&[run.stdout, run.stderr].concat()).into_owned();
        assert!(run.status.success() && output.contains(" 1 passed"), "{output}");
    }

    async fn furnish() -> Self {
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
        let namespace =
            Self { _files: files, _name_server: UdpSocket::bind("127.0.0.53:53").await.unwrap() };
        namespace.set_hosts("");
        namespace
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
