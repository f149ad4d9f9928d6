//! `zklb lock` and `zklb elect` around real commands.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;

use rustix::process::{Pid, geteuid, kill_process, kill_process_group, test_kill_process};
use zklb_localzk::free_port;
use zklb_testkit::{Cluster, Fault, Process, Proxy, Signal, eventually};
use zklb_zk::{Acl, Permission};

/// Starts three processes that ignore SIGTERM, one of them a daemon, and prints their ids.
const STUBBORN_FAMILY: &str = r#"trap "" TERM; sleep 100 & a=$!; b=$(setsid sleep 100 >/dev/null 2>&1 & echo $!); echo "$$ $a $b started""#;

/// The wrapper leaves ignored signals ignored, and tests that run in the background inherit some.
fn wrap(cluster: &Cluster, flags: &str, script: &str) -> Process {
    let zklb = cluster.command("zklb", flags);
    let mut env = Command::new("env");
    for (name, value) in zklb.get_envs() {
        match value {
            Some(value) => env.env(name, value),
            None => env.env_remove(name),
        };
    }
    env.arg("--default-signal").arg(zklb.get_program()).args(zklb.get_args());
    Process::spawn(env.args(["--", "sh", "-c", script]))
}

async fn family_of(wrapper: &Process) -> Vec<Pid> {
    wrapper.prints("started").await;
    wrapper.stdout().split(' ').filter_map(|word| Pid::from_raw(word.parse().ok()?)).collect()
}

fn all_dead(family: &[Pid]) -> bool {
    family.len() == 3 && family.iter().all(|pid| test_kill_process(*pid).is_err())
}

#[tokio::test]
async fn the_command_gets_its_streams_arguments_and_token_and_gives_its_status() {
    let cluster = Cluster::chrooted().await;
    let mut last_token = 0;
    for verb in ["lock", "elect"] {
        let script = r#"read line; echo "$line $1 $ZKLB_FENCING_TOKEN"; echo oops >&2; exit 7"#;
        let mut command = cluster.command("zklb", &format!("{verb} /p -- sh -c"));
        let mut wrapper = Process::spawn(command.args([script, "sh", "--a b;"]));
        wrapper.write("in\n");
        assert_eq!(wrapper.exit().await.code(), Some(7));
        assert_eq!(wrapper.stderr(), "oops\n");
        let token = wrapper.stdout().strip_prefix("in --a b; ").unwrap().trim().parse().unwrap();
        assert!(token > last_token);
        last_token = token;
        assert!(cluster.children("/p").await.is_empty());
    }
    assert_eq!(wrap(&cluster, "lock /p", "kill -USR1 $$").exit().await.code(), Some(128 + 10));
    for (program, status) in [("no-such-program", 127), ("/etc/passwd", 126)] {
        let mut wrapper =
            Process::spawn(&mut cluster.command("zklb", &format!("lock /p -- {program}")));
        assert_eq!(wrapper.exit().await.code(), Some(status));
        assert!(wrapper.stderr().lines().count() == 1 && wrapper.stderr().contains(program));
    }
}

#[tokio::test]
async fn shared_holders_overlap_and_others_wait_time_out_or_are_interrupted() {
    let cluster = Cluster::chrooted().await;
    let mut readers = [(); 2].map(|()| wrap(&cluster, "lock /p --shared", "echo in; cat"));
    for reader in &readers {
        reader.prints("in").await;
    }
    for flags in ["--timeout 0", "--timeout 200ms", "--timeout 0 --write"] {
        let mut hasty = wrap(&cluster, &format!("lock /p {flags}"), "echo ran");
        assert_eq!((hasty.exit().await.code(), hasty.stdout()), (Some(124), String::new()));
    }
    let mut interrupted = wrap(&cluster, "lock /p", "echo ran");
    cluster.has_children("/p", 3).await;
    interrupted.signal(Signal::TERM);
    assert_eq!((interrupted.exit().await.code(), interrupted.stdout()), (Some(143), String::new()));
    assert_eq!(cluster.children("/p").await.len(), 2);

    let mut patient = wrap(&cluster, "lock /p", "echo ran");
    cluster.has_children("/p", 3).await;
    for reader in &mut readers {
        assert_eq!(patient.stdout(), "");
        reader.exit().await;
    }
    assert!(patient.exit().await.success() && patient.stdout() == "ran\n");
}

#[tokio::test]
async fn signals_reach_the_command_and_the_lock_is_held_until_it_has_cleaned_up() {
    let cluster = Cluster::chrooted().await;
    let script = r#"trap "echo hup" HUP; trap "echo term; read x; exit 3" TERM; echo up; while :; do sleep 0.05; done"#;
    let mut wrapper = wrap(&cluster, "lock /p", script);
    wrapper.prints("up").await;
    for (signal, seen) in [(Signal::HUP, "hup"), (Signal::TERM, "term")] {
        wrapper.signal(signal);
        wrapper.prints(seen).await;
    }
    assert_eq!(cluster.children("/p").await.len(), 1);
    assert_eq!(wrapper.exit().await.code(), Some(3));

    let mut nohup = Command::new("nohup");
    nohup.arg(zklb_testkit::binary("zklb").get_program());
    let mut wrapper = Process::spawn(nohup.args([
        "lock",
        "/p",
        "--zk",
        &cluster.zk,
        "--",
        "sh",
        "-c",
        "kill -HUP $$ $PPID; echo alive",
    ]));
    assert!(wrapper.exit().await.success() && wrapper.stdout() == "alive\n");
}

#[tokio::test]
async fn what_the_command_leaves_running_is_dead_before_the_next_holder_starts() {
    let cluster = Cluster::chrooted().await;
    let mut wrapper = wrap(&cluster, "lock /p", STUBBORN_FAMILY);
    let family = family_of(&wrapper).await;
    let _next = cluster.locks().mutex("/p").unwrap().lock().await.unwrap();
    assert!(all_dead(&family));
    assert!(wrapper.exit().await.success());
}

#[tokio::test]
async fn when_the_lock_is_lost_the_whole_command_is_dead_before_the_next_holder_starts() {
    let cluster = Cluster::start(3).await;
    let proxy = Proxy::start(cluster.ensemble.nodes()[0].port());
    let mut wrapper = wrap(
        &cluster,
        &format!("lock /p --zk {}", proxy.address()),
        &format!("{STUBBORN_FAMILY}; wait"),
    );
    let family = family_of(&wrapper).await;

    proxy.set(Fault::BlackHole);
    let _next = cluster.locks().mutex("/p").unwrap().lock().await.unwrap();
    assert!(all_dead(&family));
    assert_eq!(wrapper.exit().await.code(), Some(123));
    assert!(wrapper.stderr().contains(r#"lost the lock "/p""#));
}

#[tokio::test]
async fn killing_the_wrapper_kills_its_command() {
    let cluster = Cluster::chrooted().await;
    let mut wrapper = wrap(&cluster, "lock /p", "echo up; exec sleep 100");
    wrapper.prints("up").await;
    wrapper.signal(Signal::KILL);
    // This also waits for the end of the output, which the command would hold open.
    assert_eq!(wrapper.exit().await.signal(), Some(9));
}

/// Whether it has exited, whether or not anyone has reaped it.
fn has_exited(pid: &Pid) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat"));
    stat.ok().is_none_or(|stat| stat.contains(") Z "))
}

#[tokio::test]
async fn whatever_kills_or_stops_the_wrapper_the_whole_command_is_dead_before_the_next_holder_starts()
 {
    let mut cluster = Cluster::start(1).await;
    cluster.session_timeout = "3s";
    let inject = async |verb: &str, victim: &str| {
        let path = format!("/{verb}-{victim}");
        let mut command = cluster.command("zklb", &format!("{verb} {path} -- sh -c"));
        command.arg(format!("{STUBBORN_FAMILY}; echo $PPID >&2; wait")).process_group(0);
        let wrapper = Process::spawn(&mut command);
        let family = family_of(&wrapper).await;
        wrapper.logs("\n").await;
        let parent = wrapper.stderr().lines().find_map(|line| Pid::from_raw(line.parse().ok()?));
        match victim {
            "wrapper" => wrapper.signal(Signal::KILL),
            "group" => kill_process_group(wrapper.pid(), Signal::KILL).unwrap(),
            "parent" => kill_process(parent.unwrap(), Signal::KILL).unwrap(),
            _ => wrapper.signal(Signal::STOP),
        }
        let _next = cluster.locks().mutex(&path).unwrap().lock().await.unwrap();
        assert!(family.len() == 3 && family.iter().all(has_exited), "{path}");
    };
    tokio::join!(
        inject("lock", "wrapper"),
        inject("elect", "wrapper"),
        inject("lock", "group"),
        inject("lock", "parent"),
        inject("lock", "stopped"),
    );
}

#[tokio::test]
async fn the_command_finds_no_secret_in_its_environment_or_in_those_of_our_processes() {
    let cluster = Cluster::chrooted().await;
    let script = r#"wrapper=$(cut -d' ' -f4 /proc/$PPID/stat); env
        for process in $PPID $wrapper; do tr '\0' '\n' </proc/$process/environ; done; echo done"#;
    for verb in ["lock", "elect"] {
        let mut command = Command::new("setpriv");
        // Root's capabilities would let the command read any process's memory.
        command.args(geteuid().is_root().then_some("--bounding-set=-all"));
        command.arg(zklb_testkit::binary("zklb").get_program());
        command.args([verb, "/locks/p", "--zk", &cluster.zk, "--zk-user", "app"]);
        command.envs([("ZKLB_ZK_PASSWORD", "s3cret"), ("ZKLB_CHECK_SEND", "AUTH s3cret")]);
        let mut wrapper = Process::spawn(command.args(["--", "sh", "-c", script]));
        assert!(wrapper.exit().await.success());
        let said = wrapper.stdout();
        assert!(said.contains("ZKLB_FENCING_TOKEN") && said.ends_with("done\n"));
        assert!(!said.contains("s3cret"));
    }
}

/// A change of user clears the parent-death signal. `setpriv --pdeathsig clear` has the same effect, and needs no root.
#[tokio::test]
async fn killing_the_wrapper_kills_a_command_that_has_lost_its_parent_death_signal() {
    let cluster = Cluster::chrooted().await;
    for flags in ["lock /p", "elect /e"] {
        let script = r#"exec setpriv --pdeathsig clear sh -c 'trap "echo usr1" USR1; echo up
            for _ in $(seq 2000); do sleep 0.05; done'"#;
        let mut wrapper = wrap(&cluster, flags, script);
        wrapper.prints("up").await;
        // A wrapper that passes signals on has finished starting the command.
        wrapper.signal(Signal::USR1);
        wrapper.prints("usr1").await;
        wrapper.signal(Signal::KILL);
        assert_eq!(wrapper.exit().await.signal(), Some(9));
    }
}

#[tokio::test]
async fn elect_runs_one_copy_and_watch_prints_each_leader_as_text() {
    let mut cluster = Cluster::start(3).await;
    cluster.session_timeout = "3s";
    let mut watch = Process::spawn(&mut cluster.command("zklb", "elect /e --watch"));
    let mut first = wrap(&cluster, "elect /e --id first", "echo leading; cat");
    watch.prints("first").await;
    let second = wrap(&cluster, "elect /e --id \x1b[2Jsecond", "echo leading; cat");
    cluster.has_children("/e", 2).await;
    assert_eq!(second.stdout(), "");

    first.prints("leading").await;
    first.signal(Signal::STOP);
    second.prints("leading").await;
    first.signal(Signal::CONT);
    eventually("the deposed leader to exit", async || !first.is_running()).await;
    assert_eq!(first.exit().await.code(), Some(123));

    watch.prints("second").await;
    watch.signal(Signal::INT);
    assert!(watch.exit().await.success());
    assert_eq!(watch.stdout(), "first\n\\u{1b}[2Jsecond\n");
}

#[tokio::test]
async fn without_the_lock_the_command_does_not_run_and_the_cause_is_named() {
    let cluster = Cluster::start(1).await;
    let zk = cluster.observer().await;
    zk.mkdir("/closed").await.unwrap();
    zk.set_acl("/closed", &[Acl::anyone(Permission::READ)]).await.unwrap();
    let kazoo_named = wrap(&cluster, "lock /k --naming kazoo", "echo in; cat");
    kazoo_named.prints("in").await;
    let nowhere = format!("/p --session-timeout 500ms --zk 127.0.0.1:{}", free_port().unwrap());
    for verb in ["lock", "elect"] {
        for (flags, cause) in [
            ("/a/../b", "cannot be the name"),
            ("/", "below the root"),
            ("/closed", "refuses /closed: permission is denied"),
            ("/k", "use kazoo's naming"),
            (&nowhere, "no ZooKeeper answers"),
            (&format!("{nowhere} --timeout 100ms"), "no ZooKeeper answers"),
        ] {
            let mut wrapper = wrap(&cluster, &format!("{verb} {flags}"), "echo ran");
            assert_eq!((wrapper.exit().await.code(), wrapper.stdout()), (Some(125), String::new()));
            assert!(wrapper.stderr().lines().last().unwrap().contains(cause), "{flags}");
        }
    }
}

/// Runs `script` in a shell, with `$zklb` for the binary.
fn shell(cluster: &Cluster, script: &str) -> Process {
    let mut shell = Command::new("sh");
    shell.env("zklb", zklb_testkit::binary("zklb").get_program()).env("ZKLB_ZK", &cluster.zk);
    Process::spawn(shell.args(["-c", script]))
}

#[tokio::test]
async fn children_that_the_wrapper_inherited_are_neither_killed_nor_awaited() {
    let cluster = Cluster::chrooted().await;
    let sidecar = r#"(while kill -0 $$ 2>/dev/null; do sleep 0.05; done; echo survived) &"#;
    let mut wrapper =
        shell(&cluster, &format!(r#"{sidecar} exec "$zklb" lock /p sh -c 'sleep 100 &'"#));
    assert!(wrapper.exit().await.success());
    assert_eq!(wrapper.stdout(), "survived\n");
}

#[tokio::test]
async fn a_nested_lock_does_not_inherit_the_outer_ones_sharing() {
    let cluster = Cluster::chrooted().await;
    let script = r#"ZKLB_SHARED=1 "$zklb" lock /a -- "$zklb" lock /b -- "$zklb" lock /b --timeout 0 -- true"#;
    assert_eq!(shell(&cluster, script).exit().await.code(), Some(124));
}

#[tokio::test]
async fn an_interrupted_wrapper_releases_and_then_dies_of_the_signal() {
    let cluster = Cluster::chrooted().await;
    let mut wrapper = wrap(&cluster, "lock /p", "echo up; exec sleep 100");
    wrapper.prints("up").await;
    wrapper.signal(Signal::INT);
    assert_eq!(wrapper.exit().await.signal(), Some(2));
    assert!(cluster.children("/p").await.is_empty());
}

#[tokio::test]
async fn suspending_the_wrapper_suspends_even_a_daemon_for_good_once_the_lock_is_lost() {
    let cluster = Cluster::start(1).await;
    let script = "setsid sh -c 'while echo tick; do sleep 0.02; done' & wait";
    let mut wrapper = wrap(&cluster, "lock /p --session-timeout 3s", script);
    wrapper.prints("tick").await;
    wrapper.signal(Signal::TSTP);
    let _next = cluster.locks().mutex("/p").unwrap().lock().await.unwrap();
    let ticks = wrapper.stdout();
    tokio::time::sleep(std::time::Duration::from_millis(300)).await;

    wrapper.signal(Signal::CONT);
    assert_eq!(wrapper.exit().await.code(), Some(123));
    assert_eq!(wrapper.stdout(), ticks);
}
