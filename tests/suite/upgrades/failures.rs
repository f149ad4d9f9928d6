//! A successor that fails or dies before it has taken over costs nothing.

use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use tokio::time::timeout;
use zklb_localzk::free_port;
use zklb_testkit::Pace::{Bulk, Closed, Idle, Stalled, Trickle};
use zklb_testkit::Step::{After, Before};
use zklb_testkit::procfs::{descriptors, pipes_and_others};
use zklb_testkit::{
    Cluster, ControlRelay, Greeter, NOBODY, Process, Signal, Traffic, Upgradable, eventually,
    eventually_eq, greeted, listener_table, without_settings,
};

use super::{TwoHops, assert_record_held, publishes, watch_record};
use crate::streams::echoes;

const GOES_ON: &str = "the hand-over has failed, so this process goes on";
/// The old process gives its streams up when this arrives.
const POINT_OF_NO_RETURN: &str = "holding";

fn successor_behind_relay(old: &Upgradable) -> (Process, ControlRelay) {
    let relay = ControlRelay::to(&old.control());
    (Process::spawn(old.command().arg("--control").arg(relay.path())), relay)
}

async fn kill(mut successor: Process, relay: ControlRelay) {
    successor.signal(Signal::KILL);
    successor.exit().await;
    drop(relay);
}

/// Waits until `old` has reported more than `earlier` failed hand-overs.
async fn gives_up(old: &Upgradable<'_>, earlier: usize) {
    eventually("the old process to give up", async || failures(old) > earlier).await;
}

fn failures(old: &Upgradable) -> usize {
    old.stderr().matches(GOES_ON).count()
}

#[tokio::test]
async fn a_successor_that_is_killed_or_frozen_at_any_step_loses_nothing() {
    let cluster = Cluster::shared().await;
    let mut traffic = Traffic::start();
    let TwoHops { mut agent, listener, forwarder, .. } =
        TwoHops::start(&cluster, traffic.port).await;
    let mix = [
        (1, Bulk, Bulk),
        (1, Stalled, Trickle),
        (1, Trickle, Closed),
        (1, Closed, Trickle),
        (146, Idle, Idle),
    ];
    traffic.open(listener, &mix).await;
    publishes(&cluster, forwarder, 149).await;
    let record = watch_record(&cluster, 149).await;
    let (_, before) = pipes_and_others(&agent);
    traffic.start_arrivals(listener, 100);

    let messages = ["take_over", "sockets", "offer", "ready", "streams", "end"];
    let steps = messages.into_iter().flat_map(|message| [Before(message), After(message)]);
    let mut took = Default::default();
    for step in steps.chain([Before(POINT_OF_NO_RETURN)]) {
        let began = Instant::now();
        let earlier = failures(&agent);
        let (successor, mut relay) = successor_behind_relay(&agent);
        relay.pass_until(step).await.unwrap_or_else(|error| panic!("{step:?}: {error}"));
        took = began.elapsed();
        kill(successor, relay).await;
        if step != Before("take_over") {
            gives_up(&agent, earlier).await;
        }
        traffic.flows(&format!("after a kill at {step:?}")).await;
    }

    for _ in 0..4 {
        let delay = std::time::Duration::mul_f64(took, fastrand::f64());
        let (successor, mut relay) = successor_behind_relay(&agent);
        let _ = timeout(delay, relay.pass_until(Before(POINT_OF_NO_RETURN))).await;
        kill(successor, relay).await;
        traffic.flows(&format!("after a kill at {delay:?}")).await;
    }

    let (mut successor, mut relay) = successor_behind_relay(&agent);
    relay.pass_until(Before("end")).await.unwrap();
    let earlier = failures(&agent);
    successor.signal(Signal::STOP);
    // If the successor froze with its socket full of streams, the last message cannot reach it.
    tokio::select! {
        passed = relay.pass_until(After("end")) => passed.unwrap(),
        () = gives_up(&agent, earlier) => {}
    }
    gives_up(&agent, earlier).await;
    traffic.flows("while the successor is frozen").await;
    // It wakes with a copy of every socket, and must leave them alone.
    successor.signal(Signal::CONT);
    relay.pass_until(After("commit")).await.unwrap_err();
    drop(relay);
    assert_eq!(successor.exit().await.code(), Some(1));
    traffic.flows("after the successor has woken").await;

    traffic.stop_arrivals().await;
    let leaked = async || pipes_and_others(&agent).1.saturating_sub(before);
    eventually_eq("the leaked descriptors", 0, leaked).await;
    assert_eq!(agent.upgrade().await, 300);
    publishes(&cluster, forwarder, 149).await;
    assert_record_held(record).await;
    traffic.finish().await;
}

#[tokio::test]
async fn streams_flow_in_both_processes_while_the_rest_wait_for_their_batch() {
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let port = free_port().unwrap();
    let flags = format!("--forward {} --plain --port {port}", program.port);
    let mut old = Upgradable::start(&cluster, "work-server", &flags).await;
    let mut streams = Vec::new();
    for _ in 0..100 {
        streams.push(greeted(port).await.unwrap().1);
    }
    publishes(&cluster, port, 100).await;
    let record = watch_record(&cluster, 100).await;

    let (successor, mut relay) = successor_behind_relay(&old);
    relay.pass_until(After("commit")).await.unwrap();
    relay.pass_until(Before("holding")).await.unwrap();
    // Without that receipt, the old process sends no more.
    for stream in &mut streams {
        echoes(stream).await;
    }
    assert!(descriptors(&old) > 2 * 84 && descriptors(&successor) < 100);
    assert!(relay.pass_until(After("nothing")).await.is_err() && old.exit().await.success());
    for stream in &mut streams {
        echoes(stream).await;
    }
    publishes(&cluster, port, 100).await;
    assert_record_held(record).await;
}

#[tokio::test]
async fn a_successor_that_lacks_the_descriptors_gives_up_before_the_commit() {
    let cluster = Cluster::shared().await;
    let mut traffic = Traffic::start();
    let TwoHops { agent, listener, .. } = TwoHops::start(&cluster, traffic.port).await;
    traffic.open(listener, &[(1, Trickle, Trickle), (99, Idle, Idle)]).await;

    let own = agent.command();
    let mut limited = without_settings(Command::new("prlimit"));
    limited.arg("--nofile=300").arg(own.get_program()).args(own.get_args());
    let mut successor = Process::spawn(limited.arg("--control").arg(agent.control()));
    assert_eq!(successor.exit().await.code(), Some(1));
    successor.logs("the limit on open files leaves no room").await;
    gives_up(&agent, 0).await;
    traffic.flows("after the failure").await;
    traffic.finish().await;
}

#[tokio::test]
async fn a_successor_with_a_bad_file_a_taken_port_or_no_zookeeper_exits_and_the_old_one_goes_on() {
    let cluster = Cluster::shared().await;
    let mut traffic = Traffic::start();
    let TwoHops { mut agent, config, listener, forwarder } =
        TwoHops::start(&cluster, traffic.port).await;
    traffic.open(listener, &[(1, Trickle, Trickle), (1, Idle, Idle)]).await;
    publishes(&cluster, forwarder, 2).await;
    let record = watch_record(&cluster, 2).await;
    traffic.start_arrivals(listener, 20);

    let path = agent.config_path();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let good = fs::read_to_string(&path).unwrap();
    let taken = taken.local_addr().unwrap();
    let nowhere = format!("127.0.0.1:{}", free_port().unwrap());
    for (file, cause) in [
        (good.clone() + "wieght = 2\n", "weight".into()),
        (good.clone() + &listener_table("other", taken.port()), format!("listen on {taken}")),
        (good.replace(&cluster.zk, &nowhere), "ZooKeeper".into()),
    ] {
        fs::write(&path, file).unwrap();
        let mut successor = agent.spawn_successor();
        assert_eq!(successor.exit().await.code(), Some(1), "{cause}");
        assert!(successor.stderr().lines().last().unwrap().contains(&cause), "{cause}");
        traffic.flows(&format!("after a failure of {cause:?}")).await;
    }
    agent.logs(GOES_ON).await;

    agent.configure(&config);
    agent.upgrade().await;
    assert_record_held(record).await;
    traffic.finish().await;
}

/// `scripts/test` leaves this out, and says so, unless it runs as root.
#[tokio::test]
async fn a_successor_of_another_user_is_refused() {
    assert!(rustix::process::geteuid().is_root(), "only root can be another user");
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let port = free_port().unwrap();
    let flags = format!("--forward {} --plain --port {port}", program.port);
    let mut old = Upgradable::start(&cluster, "work-server", &flags).await;
    publishes(&cluster, port, 0).await;
    let (_, mut stream) = greeted(port).await.unwrap();

    // The socket's mode refuses first. Once that is opened up, the process itself must.
    for is_open_to_all in [false, true] {
        if is_open_to_all {
            for path in [old.control().parent().unwrap(), &old.control()] {
                fs::set_permissions(path, Permissions::from_mode(0o777)).unwrap();
            }
        }
        // The path is relative, since that user may have no way to the binary's folder.
        let own = old.command();
        let mut other = Command::new("setpriv");
        other.current_dir(Path::new(own.get_program()).parent().unwrap());
        other.args([format!("--reuid={NOBODY}"), format!("--regid={NOBODY}")]);
        other.args(["--clear-groups", "./work-server", "--zk", &cluster.zk]).args(own.get_args());
        other.args(["--service", &cluster.name, "--control"]).arg(old.control());
        let mut successor = Process::spawn(&mut other);
        assert_eq!(successor.exit().await.code(), Some(1));
        assert!(!successor.stderr().contains("took over"));
        echoes(&mut stream).await;
    }
    old.logs(&format!("user {NOBODY}")).await;
    assert_eq!(old.upgrade().await, 1);
    echoes(&mut stream).await;
}
