//! The agent as a daemon: its descriptors, its signals, its logs, detaching, and containers.

use std::fs;
use std::path::Path;
use std::process::Command;

use rustix::process::{Pid, getsid, kill_process, test_kill_process};
use serde_json::Value;
use tempfile::TempDir;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use zklb_localzk::free_port;
use zklb_testkit::http::get;
use zklb_testkit::{
    Cluster, Greeter, Pki, Process, Signal, Upgradable, binary, eventually, greeted, in_time,
    procfs, without_settings,
};

use crate::streams::echoes;

/// `zklb`, run by another command.
fn zklb_under(wrapper: &str) -> Command {
    let mut words = wrapper.split(' ');
    let mut command = without_settings(Command::new(words.next().unwrap()));
    command.args(words).arg(binary("zklb").get_program());
    command
}

fn listener_to(program: &Greeter, port: u16) -> String {
    format!(
        "\n[[listener]]\nlisten = {port}\nservers = '127.0.0.1:{}'\nconnect-timeout = '1m'\n",
        program.port
    )
}

#[tokio::test]
async fn three_listeners_share_one_budget_of_descriptors_and_reload_while_it_is_used_up() {
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let admin = free_port().unwrap();
    let ports = [(); 3].map(|()| free_port().unwrap());
    let config = |keepalive| {
        format!(
            "admin = {admin}\nkeepalive = '{keepalive}s'{}",
            ports.map(|port| listener_to(&program, port)).concat()
        )
    };
    let agent =
        Upgradable::agent_by(zklb_under("prlimit --nofile=1024"), &cluster, &config(30)).await;
    let mut clients = Vec::new();
    for port in ports.into_iter().cycle().take(600) {
        clients.push(TcpStream::connect(("127.0.0.1", port)).await.unwrap());
    }
    agent.logs("the limit on open files allows no more streams").await;
    eventually("two thirds of the descriptors in use", async || procfs::descriptors(&agent) > 683)
        .await;
    assert_eq!(get(admin, "/readyz").await.0, 200);
    let reloaded = agent.reload(&config(31)).await.unwrap();
    assert!(reloaded.contains("3 changed"), "{reloaded}");

    // Each that ends makes room for one that waits.
    let is_served = async |mut client: TcpStream| {
        assert_eq!(in_time("a greeting", client.read_u16()).await.unwrap(), program.port);
        echoes(&mut client).await;
    };
    futures_util::future::join_all(clients.into_iter().map(is_served)).await;
}

#[tokio::test]
async fn a_reload_changes_the_format_of_the_log_and_each_line_still_names_its_service() {
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let port = program.port;
    let service = &cluster.name;
    let config = |format| {
        format!(
            "log-format = '{format}'\n[[server]]\nservice = '{service}'\nobserve = {port}\ncheck-interval = '50ms'\n"
        )
    };
    let agent = Upgradable::agent(&cluster, &config("text")).await;
    agent.reload(&config("json")).await.unwrap();
    drop(program);
    agent.logs("is down").await;
    let log = agent.stderr();
    let line: Value = log.lines().find(|it| it.contains("is down")).unwrap().parse().unwrap();
    assert_eq!(line["span"]["service"], cluster.name);

    agent.reload(&config("text")).await.unwrap();
    let _program = Greeter::on("127.0.0.1", port).await;
    let named = format!("observer{{service={}}}: 127.0.0.1:{port} is up", cluster.name);
    eventually("a second line of text", async || agent.stderr().matches(&named).count() == 2).await;
}

#[tokio::test]
async fn any_command_with_a_log_file_opens_it_again_at_sigusr1() {
    let cluster = Cluster::shared().await;
    let folder = TempDir::new().unwrap();
    let log = folder.path().join("log");
    let flags = format!("status --watch --log info --log-file {}", log.display());
    let mut command = Process::spawn(&mut cluster.command("zklb", &flags));
    comes_to_hold(&log, "connected to ZooKeeper").await;
    fs::rename(&log, log.with_extension("1")).unwrap();
    command.signal(Signal::USR1);
    eventually("a new file", async || log.exists()).await;
    assert!(command.is_running());
}

#[tokio::test]
async fn a_check_command_runs_in_the_folder_of_the_agents_file() {
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let config = format!(
        "[[server]]\nservice = '{}'\nobserve = {}\ncheck-command = 'test -e agent.toml'\ncheck-timeout = '20s'\n",
        cluster.name, program.port
    );
    let _agent = Upgradable::agent(&cluster, &config).await;
    cluster.reaches(program.port, "up").await;
}

/// The process whose id is in a file, which is killed when this is dropped.
struct PidFile<'a>(&'a Path);

impl PidFile<'_> {
    fn pid(&self) -> Option<Pid> {
        Pid::from_raw(fs::read_to_string(self.0).ok()?.trim().parse().ok()?)
    }

    fn signal(&self, signal: Signal) {
        kill_process(self.pid().unwrap(), signal).unwrap();
    }
}

impl Drop for PidFile<'_> {
    fn drop(&mut self) {
        self.pid().inspect(|pid| _ = kill_process(*pid, Signal::KILL));
    }
}

async fn comes_to_hold(path: &Path, text: &str) {
    let what = format!("{text:?} in {}", path.display());
    eventually(&what, async || fs::read_to_string(path).is_ok_and(|it| it.contains(text))).await;
}

#[tokio::test]
async fn a_detached_agent_lets_its_caller_go_and_takes_the_signals_of_nginx() {
    let program = Greeter::start().await;
    let port = free_port().unwrap();
    let folder = TempDir::new().unwrap();
    let [config, pid_path, log, access] =
        ["agent.toml", "pid", "log", "access"].map(|it| folder.path().join(it));
    let process = "control = 'control'\npid-file = 'pid'\nlog-file = 'log'\naccess-log = 'access'";
    fs::write(&config, process.to_owned() + &listener_to(&program, port)).unwrap();
    let agent = PidFile(&pid_path);
    // This waits for the end of the command's output too, as ssh does.
    let mut command =
        Process::spawn(binary("zklb").args(["agent", "--detach", "--config"]).arg(&config));
    assert!(command.exit().await.success());
    let first = agent.pid().unwrap();
    assert_eq!(getsid(Some(first)), Ok(first));
    let (_, mut stream) = greeted(port).await.unwrap();

    comes_to_hold(&log, "ready").await;
    for path in [&log, &access] {
        fs::rename(path, path.with_extension("1")).unwrap();
    }
    agent.signal(Signal::USR1);
    eventually("new files", async || log.exists() && access.exists()).await;

    agent.signal(Signal::USR2);
    comes_to_hold(&log, &format!("took over 1 stream from process {first}")).await;
    eventually("the new process's id", async || agent.pid().is_some_and(|pid| pid != first)).await;
    echoes(&mut stream).await;
    assert!(test_kill_process(agent.pid().unwrap()).is_ok());

    agent.signal(Signal::QUIT);
    comes_to_hold(&log, "stopping, with 1 stream").await;
    echoes(&mut stream).await;
    drop(stream);
    comes_to_hold(&access, "client_closed").await;
    eventually("the removal of the id", async || !pid_path.exists()).await;
}

#[tokio::test]
async fn the_first_process_of_a_container_refuses_a_successor_within_it() {
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let port = free_port().unwrap();
    let container = zklb_under("unshare --map-root-user --pid --fork --kill-child");
    let agent = Upgradable::agent_by(container, &cluster, &listener_to(&program, port)).await;
    let (_, mut stream) = greeted(port).await.unwrap();
    let first = procfs::with_children(&agent)[1];
    kill_process(Pid::from_raw(first.cast_signed()).unwrap(), Signal::USR2).unwrap();
    agent.logs("error: cannot take over: the other process refuses: it is its container's main process").await;
    echoes(&mut stream).await;
}

#[tokio::test]
async fn a_tls_client_that_names_the_server_by_its_ip_address_leaves_no_line_in_the_log() {
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let pki = Pki::default();
    let mut forwarder =
        cluster.forward(program.port, &format!("--plain {}", pki.identity("tls", "server"))).await;
    let connect =
        format!("openssl s_client -connect {} -servername 127.0.0.1", forwarder.address());
    assert!(Process::run(&connect).await.contains("BEGIN CERTIFICATE"));
    forwarder.signal(Signal::TERM);
    forwarder.exit().await;
    assert!(!forwarder.stderr().contains("WARN"), "{}", forwarder.stderr());
}
