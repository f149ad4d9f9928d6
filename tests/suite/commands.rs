//! The three commands as a person at a shell meets them.

use std::net::TcpListener;
use std::os::unix::process::CommandExt;

use tempfile::TempDir;
use zklb_localzk::{Ensemble, free_port};
use zklb_testkit::{Cluster, Greeter, Process, Runner, Signal, WorkServer, binary, eventually};

use crate::streams::echoes;

fn run(line: &str) -> std::process::Command {
    let mut words = line.split(' ');
    let mut command = binary(words.next().unwrap());
    command.args(words);
    command
}

#[tokio::test]
async fn bad_input_gets_one_line_that_names_the_cause_and_a_failing_status() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap().port();
    let free = free_port().unwrap();
    for (line, cause) in [
        ("work-server --port 70000", "'70000' for '--port"),
        (&format!("work-server --port {taken}"), "already in use"),
        ("work-server --prot 1", "similar argument exists: '--port'"),
        ("work-server --zk a:1,b:x", r#""b:x" needs a port"#),
        ("work-server --zk=", "names no host"),
        ("work-server --zk tcp+tls://a:1", "unsupported scheme"),
        ("work-server --bind 127.0.0.1:80", "with no port"),
        ("work-server --advertise 0.0.0.0", "wildcard"),
        ("work-server --max-connections 0", "from 1 to"),
        ("work-server --weight -1", "from 1 to"),
        ("work-server --max-frame lots", "such as 64KiB"),
        ("work-server --service a/b", "cannot be the name"),
        ("work-server --registry-path /a/../b", "cannot be the name"),
        ("work-server --session-timeout 6", "with its unit"),
        ("client-runner --sessions 0", "from 1 to"),
        ("client-runner --sessions 1 --rate NaN", "write 0, or a number"),
        ("client-runner --sessions 1 --rate -1", "write 0, or a number"),
        ("client-runner --rate 5", "--sessions"),
        ("client-runner --heartbeat 1ms", "from 10ms to 5m"),
        ("client-runner --servers localhost", "has no port"),
        ("client-runner --listen 1 --sessions 1", "cannot be used with"),
        ("client-runner --listen 1 --timeout 1s", "sees no requests"),
        ("client-runner --listen 1 --threads 0", "from 1 to"),
        ("client-runner --listen 1 --idempotent", "sees no requests"),
        ("client-runner --idempotent --no-retry", "cannot be used with"),
        ("client-runner --keepalive off", "needs --listen"),
        (&format!("client-runner --listen {taken}"), "already in use"),
        (&format!("client-runner --listen {free} --servers localhost:{free}"), "own address"),
        (&format!("work-server --forward {free} --port {free}"), "own address"),
        ("work-server --forward redis", "has no port"),
        ("work-server --forward 1 --observe 2", "cannot be used with"),
        ("work-server --forward 1 --check-send \\q", "the escapes are"),
        ("work-server --forward 1 --rebalance-rate 5", "needs --protocol or --rebalance-streams"),
        ("work-server --observe 1 --plain", "off the data path"),
        ("work-server --observe 1 --rebalance-streams", "needs --protocol"),
        ("client-runner --listen 1 --rebalance-streams", "needs --protocol"),
        ("client-runner --protocol grpc", "needs --listen"),
        ("work-server --observe 192.0.2.250:1", "not on this machine"),
        ("work-server --check-expect ok", "needs --forward or --observe"),
        ("zklb lock /p", "<COMMAND>"),
        ("zklb lock /p --shared --write -- true", "cannot be used with"),
        ("zklb elect /p", "a command or --watch"),
        ("zklb elect /p --watch -- true", "a command or --watch"),
        ("zklb elect /p --watch --id me", "--id is for a candidate"),
        ("work-server --admin nowhere:1", "an IP address and a port"),
        (&format!("work-server --admin {taken}"), "for --admin: Address already in use"),
        (&format!("zklb dashboard --listen {taken}"), "for --listen: Address already in use"),
        ("zklb status --all --service a", "cannot be used with"),
        ("zklb completions csh", "possible values: bash"),
        ("zklb nonsense", "unrecognized subcommand"),
        (&format!("zklb zookeeper --port {taken}"), "already in use"),
    ] {
        // A ZooKeeper that says nothing, since one that refuses could be reported ahead of the error.
        let mut process = Process::spawn(run(line).env("ZKLB_ZK", format!("127.0.0.1:{taken}")));
        assert!(matches!(process.exit().await.code(), Some(1 | 2)), "{line}");
        let stderr = process.stderr();
        assert!(stderr.lines().count() == 1 && stderr.contains(cause), "{line}: {stderr}");
        assert_eq!(process.stdout(), "");
    }
}

#[tokio::test]
async fn a_flag_of_the_runner_that_has_no_effect_beside_the_others_is_named() {
    let server = WorkServer::unregistered("").await;
    for (flags, warning) in [
        ("--hash-bound 1.25", "hash-bound has no effect"),
        ("--max-queued 5", "max-queued has no effect"),
        ("--retries 0 --retry-floor 5", "retry-floor have no effect"),
        ("--breaker closed --breaker-pause 1s", "breakers have no effect"),
        ("--service other", "--service has no effect with --servers"),
    ] {
        let line = format!("client-runner --servers {} {flags}", server.address());
        let mut console = Process::spawn(&mut run(&line));
        assert!(console.exit().await.success());
        assert!(console.stderr().contains(warning), "{flags}");
    }
}

#[tokio::test]
async fn variables_yield_to_flags_and_count_as_unset_when_empty() {
    let cluster = Cluster::shared().await;
    let _server = cluster.server("").await;
    let mut console = cluster.command("client-runner", &format!("--zk {}", cluster.zk));
    console.envs([
        ("ZKLB_SERVERS", "127.0.0.1:1"),
        ("ZKLB_RATE", "5"),
        ("ZKLB_SESSIONS", ""),
        ("ZKLB_NO_RETRY", ""),
    ]);
    let mut console = Process::spawn(&mut console);
    console.write("hello\n");
    assert!(console.exit().await.success() && console.stdout() == "hello\n");

    let mut misled = Process::spawn(run("client-runner").env("ZKLB_HEARTBEAT", "100"));
    assert_eq!(misled.exit().await.code(), Some(2));
    assert!(misled.stderr().contains("(set by ZKLB_HEARTBEAT)"));
}

#[tokio::test]
async fn what_kubernetes_and_docker_links_inject_is_ignored_with_a_warning() {
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let mut observer = cluster.command("work-server", &format!("--observe {}", program.port));
    let observer = Process::spawn(observer.env("ZKLB_PORT", "tcp://10.0.0.1:80"));
    observer.logs("ignoring ZKLB_PORT").await;
    observer.logs("registered as").await;

    let server = WorkServer::unregistered("").await;
    let mut console = run(&format!("client-runner --servers {}", server.address()));
    let mut console = Process::spawn(console.env("ZKLB_TLS_SERVER_NAME", "/web/zklb-tls-server"));
    assert!(console.exit().await.success());
    assert!(console.stderr().contains("ignoring ZKLB_TLS_SERVER_NAME"));

    // Only a command that would have read the variable speaks of it.
    for (line, warns) in [("zklb zookeeper --port 0", true), ("zklb completions bash", false)] {
        let mut command = run(line);
        command.envs([("ZKLB_ZOOKEEPER_PORT", "udp://[fd00::1]:53"), ("ZOOKEEPER_HOME", "/none")]);
        let mut process = Process::spawn(&mut command);
        assert_ne!(process.exit().await.code(), Some(2));
        assert_eq!(process.stderr().contains("ignoring ZKLB_ZOOKEEPER_PORT"), warns, "{line}");
    }
}

/// What `line` says as it fails, with these `ZKLB_` variables.
async fn failure(line: &str, variables: &[(&str, &str)]) -> String {
    let variables = variables.iter().map(|(name, value)| (format!("ZKLB_{name}"), value));
    let mut process = Process::spawn(run(line).envs(variables));
    assert!(!process.exit().await.success(), "{line}");
    process.stderr()
}

#[tokio::test]
async fn variables_that_ask_for_a_shared_and_an_exclusive_lock_at_once_are_refused() {
    let said =
        failure("zklb lock /p --zk 127.0.0.1:1 true", &[("SHARED", "1"), ("WRITE", "1")]).await;
    assert!(said.contains("are both set"), "{said}");
}

#[tokio::test]
async fn a_commands_own_variable_wins_over_one_that_others_read_differently() {
    for (line, own, shared) in [
        ("work-server", "SERVER_TLS_CERT", "TLS_CERT"),
        ("client-runner", "CLIENT_TLS_CA", "TLS_CA"),
    ] {
        for (value, used) in [("first", "first"), ("", "second")] {
            let said = failure(line, &[(own, value), (shared, "second")]).await;
            assert!(said.contains(used), "{line}: {said}");
        }
    }
}

#[tokio::test]
async fn a_bad_value_is_blamed_on_the_variable_that_it_came_from_and_on_no_other() {
    for (line, variables, blamed) in [
        ("zklb lock /p true", &["REQUEST_TIMEOUT", "LOCK_TIMEOUT"][..], Some("LOCK_TIMEOUT")),
        ("zklb status", &["ELECT_WATCH", "STATUS_WATCH"], Some("STATUS_WATCH")),
        ("client-runner --listen 1", &["PROTOCOL", "LISTEN_PROTOCOL"], Some("LISTEN_PROTOCOL")),
        ("zklb status", &["LOG"], Some("LOG")),
        ("zklb config get", &["JSON"], Some("JSON")),
        ("zklb dashboard", &["LISTEN", "DASHBOARD_LISTEN"], Some("DASHBOARD_LISTEN")),
        ("zklb zookeeper", &["PORT", "ZOOKEEPER_PORT"], Some("ZOOKEEPER_PORT")),
        ("zklb drain a:1", &["RATE", "DRAIN_RATE"], Some("DRAIN_RATE")),
        ("zklb dashboard --listen bad", &["LISTEN", "DASHBOARD_LISTEN"], None),
    ] {
        let said = failure(line, &Vec::from_iter(variables.iter().map(|it| (*it, "bad")))).await;
        let named = said.split_once("(set by ZKLB_").map(|(_, rest)| rest.trim_end());
        assert_eq!(named.and_then(|name| name.strip_suffix(')')), blamed, "{line}: {said}");
    }
}

#[tokio::test]
async fn sighup_ends_nothing_that_serves_though_it_has_no_tls() {
    let cluster = Cluster::shared().await;
    let programs = Greeter::many(2).await;
    let forwarder = cluster.forward(programs[0].port, "").await;
    let observer = cluster.observe(programs[1].port, "").await;
    let listener = cluster.listener("").await;
    let server = WorkServer::unregistered("").await;
    let mut streams = listener.open(4).await;
    let dashboard = Process::spawn(&mut cluster.command("zklb", "dashboard --listen 0 --log info"));
    dashboard.prints("http://").await;

    for process in [&*forwarder, &observer, &*listener, &*server, &dashboard] {
        process.signal(Signal::HUP);
        process.logs("ignoring SIGHUP").await;
    }
    for (_, stream) in &mut streams {
        echoes(stream).await;
    }
}

#[tokio::test]
async fn a_log_that_nobody_reads_does_not_stop_a_server() {
    let port = free_port().unwrap();
    let nobody = free_port().unwrap();
    let mut shell = std::process::Command::new("sh");
    shell
        .args(["-c", r#"mkfifo log && exec "$@" 2<>log"#, "sh"])
        .arg(binary("work-server").get_program());
    shell.args(format!("--log debug --port {port} --zk 127.0.0.1:{nobody}").split(' '));
    let scratch = TempDir::new().unwrap();
    let _server = Process::spawn(shell.current_dir(scratch.path()));
    eventually("the server", async || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok())
        .await;
    // Each of these is logged, and together they are several pipes full.
    for _ in 0..3000 {
        assert_eq!(zklb_testkit::true_count(port).await, 0);
    }
}

#[tokio::test]
async fn every_flag_has_an_environment_variable() {
    for line in [
        "work-server --help",
        "client-runner --help",
        "zklb zookeeper --help",
        "zklb status --help",
        "zklb dashboard --help",
        "zklb lock --help",
        "zklb elect --help",
    ] {
        let mut process = Process::spawn(&mut run(line));
        assert!(process.exit().await.success());
        let help = process.stdout();
        let flags = help.lines().filter(|line| line.starts_with("      --")).count();
        assert!(flags > 0 && flags == help.matches("[env:").count(), "{help}");
    }
}

#[tokio::test]
async fn bash_completes_all_three_commands() {
    let script = r#"eval "$("$0" completions bash)"
        complete_last() {
            COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
            "$(complete -p "$1" | sed 's/.*-F \([^ ]*\).*/\1/')" "$1" "${@: -1}" "${@: -2:1}"
            echo "${COMPREPLY[@]}"
        }
        complete_last zklb sta; complete_last zklb status --wa; complete_last zklb i
        complete_last work-server --adm; complete_last client-runner --log-format j"#;
    let mut bash = std::process::Command::new("bash");
    let mut bash = Process::spawn(bash.args(["-c", script]).arg(binary("zklb").get_program()));
    assert!(bash.exit().await.success());
    assert_eq!(bash.stdout(), "status\n--watch\n\n--admin\njson\n");
}

#[tokio::test]
async fn the_console_echoes_lines_across_a_failover_until_exit() {
    let cluster = Cluster::shared().await;
    let first = cluster.server("").await;
    let mut console = Process::spawn(&mut cluster.command("client-runner", ""));
    console.write("one\r\n\nzwölf  \n");
    console.prints("zwölf").await;

    let _second = cluster.server("").await;
    drop(first);
    // A line that crossed the server's death may have run, and so would rightly not be sent again.
    console.logs("resumed on").await;
    console.write("two\n exit\r\nnever\n");
    eventually("the console to end", async || !console.is_running()).await;
    assert!(console.exit().await.success());
    assert_eq!(console.stdout(), "one\n\nzwölf  \ntwo\n");
}

#[tokio::test]
async fn the_console_refuses_a_line_as_it_passes_the_servers_limit_and_goes_on() {
    let server = WorkServer::unregistered("--max-frame 64KiB").await;
    let mut console =
        Process::spawn(&mut run(&format!("client-runner --servers {}", server.address())));
    let longest = "x".repeat(64 << 10);
    console.write(&format!("{longest}\r\n{longest}y\n{longest}"));
    console.write("this line has not ended");
    eventually("two refusals", async || console.stderr().matches("limit of 65536").count() == 2)
        .await;
    console.write(&format!("{longest}\nnext\n"));
    assert_eq!(console.exit().await.code(), Some(1));
    assert!(console.stdout() == format!("{longest}\nnext\n"));
    assert!(console.stderr().contains("2 of the requests got no reply"));
}

#[tokio::test]
async fn a_runner_that_never_gets_a_session_fails_and_says_why() {
    let cluster = Cluster::shared().await;
    let nobody = format!("127.0.0.1:{}", free_port().unwrap());
    for (flags, cause) in [
        ("--connect-timeout 2s", "no servers of"),
        ("--sessions 3 --duration 2s", "no servers of"),
        (&format!("--sessions 3 --duration 1s --zk {nobody}"), "zklb zookeeper"),
        (&format!("--connect-timeout 1s --servers {nobody}"), "refused"),
    ] {
        let mut runner = Process::spawn(&mut cluster.command("client-runner", flags));
        assert_eq!(runner.exit().await.code(), Some(1), "{flags}");
        assert!(runner.stderr().lines().last().unwrap().contains(cause), "{flags}");
    }
}

#[tokio::test]
async fn the_json_summary_has_its_fixed_keys_also_after_sigint() {
    let server = WorkServer::unregistered("").await;
    let mut runner = Runner::fixed(&server.address().to_string(), 2, "--rate 50");
    runner.landed().await;
    runner.signal(Signal::INT);
    assert!(runner.process.exit().await.success());

    let summary: serde_json::Value = runner.stdout().lines().last().unwrap().parse().unwrap();
    let keys =
        |object: &serde_json::Value| Vec::from_iter(object.as_object().unwrap().keys().cloned());
    assert_eq!(
        keys(&summary),
        ["answered", "failed", "failover_ms", "failovers", "latency_us", "moves", "sent"]
    );
    assert_eq!(keys(&summary["failover_ms"]), ["max", "p50", "p99"]);
    assert!(summary["latency_us"]["p50"].as_u64().unwrap() > 0);
}

#[tokio::test]
async fn zklb_zookeeper_runs_a_real_one_and_clears_it_away() {
    let scratch = TempDir::new().unwrap();
    let port = free_port().unwrap();
    let mut zookeeper =
        Process::spawn(run(&format!("zklb zookeeper --port {port}")).env("TMPDIR", scratch.path()));
    zookeeper.prints(&format!("127.0.0.1:{port}")).await;
    let server = WorkServer::start(run(&format!("work-server --zk 127.0.0.1:{port}")), 0).await;
    server.logs("registered as /services/work/").await;

    zookeeper.signal(Signal::TERM);
    assert!(zookeeper.exit().await.success());
    assert!(TcpListener::bind(("127.0.0.1", port)).is_ok());
    assert_eq!(scratch.path().read_dir().unwrap().count(), 0);

    let mut misled =
        Process::spawn(run("zklb zookeeper --port 0").env("ZOOKEEPER_HOME", scratch.path()));
    assert!(!misled.exit().await.success() && misled.stderr().contains("ZOOKEEPER_HOME is"));
}

#[tokio::test]
async fn a_local_zookeeper_purges_its_old_snapshots_and_logs() {
    let mut cluster = Cluster::on(Ensemble::start_with(1, "snapCount=4", &[]).await.unwrap());
    let folder = cluster.ensemble.nodes()[0].data_directory().join("version-2");
    let zk = cluster.observer().await;
    eventually("ten logs", async || {
        zk.set_data("/", b"", None).await.unwrap();
        folder.read_dir().unwrap().count() >= 20
    })
    .await;
    assert!(folder.join("log.1").exists());

    // ZooKeeper purges at its start, and then every hour.
    cluster.ensemble.nodes_mut()[0].kill();
    cluster.ensemble.revive().await.unwrap();
    eventually("the purge", async || !folder.join("log.1").exists()).await;
}

#[tokio::test]
async fn the_demo_shows_a_failover_and_leaves_nothing_behind_even_when_interrupted() {
    for interrupt_at in [None, Some("Starting Apache ZooKeeper"), Some("24 of 24 sessions")] {
        let scratch = TempDir::new().unwrap();
        let mut demo =
            Process::spawn(run("zklb demo").env("TMPDIR", scratch.path()).process_group(0));
        if let Some(text) = interrupt_at {
            demo.prints(text).await;
            demo.signal(Signal::INT);
        }
        assert_eq!(demo.exit().await.success(), interrupt_at.is_none());
        if interrupt_at.is_none() {
            assert_eq!(demo.stdout().matches("failover: session").count(), 8);
        }
        assert!(rustix::process::test_kill_process_group(demo.pid()).is_err());
        assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
    }
}
