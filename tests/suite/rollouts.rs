//! `zklb rollout`, and what keeps any order from emptying a service.

use futures_util::future::join_all;
use zklb_localzk::free_port;
use zklb_testkit::http::get;
use zklb_testkit::stock::{Clients, Fleet, StockServer};
use zklb_testkit::{Cluster, Greeter, Process, Signal, WorkServer, eventually, eventually_eq};

/// A rollout whose command says for which server it runs, and then exits with the status that the test sends it.
struct Rollout {
    process: Process,
    turns: usize,
}

impl Rollout {
    fn start(cluster: &Cluster, flags: &str) -> Self {
        let script =
            r#"echo "restart $ZKLB_SERVER $ZKLB_HOST $ZKLB_PROGRAM"; read status; exit "$status""#;
        let mut command = cluster.command("zklb", &format!("rollout {flags} -- sh -c"));
        Self { process: Process::spawn(command.arg(script)), turns: 0 }
    }

    fn commands(&self) -> Vec<String> {
        self.process
            .stdout()
            .lines()
            .filter_map(|line| line.strip_prefix("restart "))
            .map(String::from)
            .collect()
    }

    /// Waits until the next command runs, and returns the port of its program.
    async fn next_turn(&mut self) -> u16 {
        self.turns += 1;
        eventually("the next command", async || self.commands().len() >= self.turns).await;
        self.commands()[self.turns - 1].rsplit(':').next().unwrap().parse().unwrap()
    }

    fn end_command(&mut self, status: u8) {
        self.process.write(&format!("{status}\n"));
    }

    /// Waits for its failure, and returns what it has said of that.
    async fn fails(&mut self) -> String {
        eventually("its exit", async || !self.process.is_running()).await;
        assert_eq!(self.process.exit().await.code(), Some(1));
        self.process.stderr()
    }
}

/// Restarts every program. Each command ends before its new program listens, as `systemctl restart` may.
async fn deploy(cluster: &Cluster, fleet: &mut Fleet<'_>) {
    let mut rollout = Rollout::start(cluster, "");
    for _ in 0..fleet.ports().len() {
        let port = rollout.next_turn().await;
        fleet.stop_program(port).await;
        rollout.end_command(0);
        fleet.start_program(port).await;
    }
    rollout.process.prints("deployed 4 servers").await;
    assert!(rollout.process.exit().await.success());
}

#[tokio::test]
async fn a_rollout_restarts_four_grpc_servers_under_load_fails_no_call_and_ends_level() {
    let cluster = Cluster::shared().await;
    let mut fleet =
        Fleet::observed(&cluster, StockServer::Grpcio, 4, "--protocol grpc --check-timeout 20s")
            .await;
    let listener = cluster.listener("--protocol grpc").await;
    let mut clients = Clients::grpcio(listener.port, 16);
    clients.level(fleet.ports()).await;
    deploy(&cluster, &mut fleet).await;
    clients.level(fleet.ports()).await;
    clients.finish_unharmed().await;
}

#[tokio::test]
async fn so_does_one_behind_a_balancer_that_goes_by_readiness_and_never_retries() {
    let cluster = Cluster::shared().await;
    let flags = Some("--protocol grpc --plain --admin ADMIN --check-timeout 20s");
    let mut fleet = Fleet::start(&cluster, StockServer::Grpcio, 4, flags).await;
    let balancer = fleet.haproxy_by_readiness().await;
    let mut clients = Clients::grpcio(balancer.port, 8);
    clients.arrive(fleet.ports()).await;
    deploy(&cluster, &mut fleet).await;
    clients.level(fleet.ports()).await;
    clients.finish_unharmed().await;
}

/// Three observed programs, in the order in which a rollout takes them.
async fn observed(cluster: &Cluster) -> (Vec<Greeter>, Vec<Process>) {
    let mut programs = Greeter::many(3).await;
    programs.sort_by_key(|program| program.port);
    let observers =
        join_all(programs.iter().map(|it| cluster.observe(it.port, "--check-interval 100ms")))
            .await;
    (programs, observers)
}

async fn states(cluster: &Cluster) -> Vec<String> {
    cluster
        .records()
        .await
        .iter()
        .map(|(record, _)| record["zklb"]["state"].as_str().unwrap().into())
        .collect()
}

#[tokio::test]
async fn after_a_command_that_fails_no_other_server_is_touched_and_the_advice_finishes_the_rollout()
{
    let cluster = Cluster::shared().await;
    let (programs, _observers) = observed(&cluster).await;
    let [first, second, third] =
        [0, 1, 2].map(|index| format!("127.0.0.1:{}", programs[index].port));
    let mut rollout = Rollout::start(&cluster, "--timeout 9m");
    for status in [0, 7] {
        rollout.next_turn().await;
        rollout.end_command(status);
    }
    let said = rollout.fails().await;
    assert_eq!(rollout.commands(), [&first, &second].map(|it| format!("{it} 127.0.0.1 {it}")));
    assert!(
        said.contains("exit status: 7") && said.contains(&format!("{second} stays drained")),
        "{said}"
    );
    assert_eq!(states(&cluster).await, ["up", "draining", "up"]);

    let advice =
        said.lines().find_map(|line| line.strip_prefix("To go on from here: zklb ")).unwrap();
    let (flags, command) = advice.split_once(" -- ").unwrap();
    assert_eq!(flags, format!("rollout --service {} --timeout 9m {second} {third}", cluster.name));
    assert!(command.starts_with("sh -c 'echo "), "{command}");
    let typo = cluster.zklb(&format!("{flags} -- ./ture")).await.unwrap_err();
    assert_eq!(typo, "error: cannot run ./ture: it is not found, or not executable\n");
    cluster.zklb(&format!("{flags} -- true")).await.unwrap();
    assert_eq!(states(&cluster).await, ["up"; 3]);
}

#[tokio::test]
async fn a_second_rollout_is_refused_and_ctrl_c_touches_no_other_server() {
    let cluster = Cluster::shared().await;
    let _fleet = observed(&cluster).await;
    let mut rollout = Rollout::start(&cluster, "");
    rollout.next_turn().await;
    let refusal = cluster.zklb("rollout -- true").await.unwrap_err();
    assert!(
        refusal.contains("another rollout")
            && refusal.contains(&format!(":{}", rollout.process.pid())),
        "{refusal}"
    );

    rollout.process.signal(Signal::INT);
    assert!(rollout.fails().await.contains("interrupted"));
    assert_eq!(rollout.commands().len(), 1);
    assert_eq!(states(&cluster).await, ["draining", "up", "up"]);
}

#[tokio::test]
async fn a_program_that_does_not_come_back_stops_the_rollout_though_its_record_still_says_healthy()
{
    let cluster = Cluster::shared().await;
    let mut programs = Greeter::many(2).await;
    programs.sort_by_key(|program| program.port);
    let _observers = join_all(
        programs
            .iter()
            .map(|it| cluster.observe(it.port, "--check-interval 1h --check-failures 1")),
    )
    .await;
    let mut rollout = Rollout::start(&cluster, "--timeout 8s");
    rollout.next_turn().await;
    drop(programs.remove(0));
    rollout.end_command(0);
    let said = rollout.fails().await;
    assert!(
        said.contains("is down (it refuses connections): the --timeout of 8s has passed"),
        "{said}"
    );
    assert_eq!(states(&cluster).await, ["down", "up"]);
}

#[tokio::test]
async fn a_parallel_rollout_keeps_one_server_up_and_leaves_an_operators_drain_in_place() {
    let cluster = Cluster::shared().await;
    let (programs, _observers) = observed(&cluster).await;
    let said = cluster.zklb("rollout --parallel 9 -- true").await.unwrap();
    assert!(said.contains("2 at a time") && said.contains("deployed 3 servers"), "{said}");

    cluster.zklb(&format!("drain 127.0.0.1:{}", programs[2].port)).await.unwrap();
    let said = cluster.zklb("rollout --parallel 9 -- true").await.unwrap();
    assert!(said.contains("1 at a time") && said.contains("it stays drained"), "{said}");
    assert_eq!(states(&cluster).await, ["up", "up", "draining"]);
}

#[tokio::test]
async fn a_session_server_that_is_killed_and_started_again_comes_back_drained_until_its_turn_ends()
{
    let cluster = Cluster::shared().await;
    let server = cluster.server("").await;
    let port = server.port;
    let refusal = cluster.zklb("rollout -- true").await.unwrap_err();
    assert!(
        refusal.contains("is the last server") && !refusal.contains("stays drained"),
        "{refusal}"
    );

    let mut rollout = Rollout::start(&cluster, "--force");
    rollout.next_turn().await;
    drop(server);
    rollout.end_command(0);
    rollout.process.prints("waiting until it is healthy").await;
    let server = cluster.server_on(port, "").await;
    assert!(rollout.process.exit().await.success());
    server.logs("the order to drain is withdrawn").await;
}

#[tokio::test]
async fn a_forced_rollout_does_not_wait_for_clients_that_have_nowhere_to_go() {
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let _observer = cluster.observe(program.port, "").await;
    let _stream = zklb_testkit::greeted(program.port).await.unwrap();
    eventually_eq("the count", [(program.port, 1)], async || cluster.published().await).await;
    let said = cluster.zklb("rollout --force -- true").await.unwrap();
    assert!(said.contains("going on with 1 session left"), "{said}");
    assert_eq!(states(&cluster).await, ["up"]);
}

#[tokio::test]
async fn a_command_that_is_cut_short_takes_what_it_has_started_with_it() {
    let cluster = Cluster::shared().await;
    let _fleet = observed(&cluster).await;
    let mut command = cluster.command("zklb", "rollout -- sh -c");
    let mut rollout = Process::spawn(command.arg("sleep 600 & echo started; wait"));
    rollout.prints("started").await;
    rollout.signal(Signal::TERM);
    // This waits for the end of its output too, which `sleep` shares.
    assert_eq!(rollout.exit().await.code(), Some(1));
}

#[tokio::test]
async fn a_command_does_not_go_on_after_its_rollout_has_been_killed() {
    let cluster = Cluster::shared().await;
    let _fleet = observed(&cluster).await;
    let mut command = cluster.command("zklb", "rollout -- sh -c");
    let mut rollout = Process::spawn(command.arg("echo started; exec sleep 600"));
    rollout.prints("started").await;
    rollout.signal(Signal::KILL);
    // This waits for the end of its output too, which the command shares.
    assert_eq!(rollout.exit().await.code(), None);
}

#[tokio::test]
async fn of_drains_that_are_ordered_at_once_the_last_is_refused() {
    let cluster = Cluster::shared().await;
    let (programs, _observers) = observed(&cluster).await;
    let orders = Vec::from_iter(programs.iter().map(|it| format!("drain 127.0.0.1:{}", it.port)));
    let outcomes = join_all(orders.iter().map(|order| cluster.zklb(order))).await;
    let refusals = Vec::from_iter(outcomes.into_iter().filter_map(Result::err));
    assert!(matches!(&refusals[..], [only] if only.contains("is the last server")), "{refusals:?}");
    assert_eq!(states(&cluster).await.iter().filter(|state| *state == "up").count(), 1);
}

#[tokio::test]
async fn a_server_is_found_without_its_service_and_a_mistyped_service_is_an_error() {
    let cluster = Cluster::chrooted().await;
    let servers = cluster.servers(2).await;
    for (order, expected) in [("drain", ["draining", "up"]), ("undrain", ["up"; 2])] {
        let first = servers.iter().min_by_key(|server| server.port).unwrap();
        let mut command = cluster.command("zklb", &format!("{order} {}", first.address()));
        assert!(Process::spawn(command.env_remove("ZKLB_SERVICE")).exit().await.success());
        assert_eq!(states(&cluster).await, expected);
    }
    for command in
        ["status --service wrok", "status --json --service wrok", "rollout --service wrok -- true"]
    {
        let error = cluster.zklb(command).await.unwrap_err();
        assert!(
            error.contains(&format!(
                r#"there is no service "wrok"; the services are "{}""#,
                cluster.name
            )),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_plain_forwarder_is_ready_without_zookeeper_and_admits_for_a_while_after_sigterm_once_it_is_probed()
 {
    let program = Greeter::start().await;
    let admin = free_port().unwrap();
    let flags = format!("--forward {} --plain --admin {admin}", program.port);
    let mut forwarder = WorkServer::unregistered(&flags).await;
    let readiness = async || get(admin, "/readyz").await.0;
    eventually_eq("its readiness", 200, readiness).await;
    forwarder.signal(Signal::TERM);
    eventually_eq("its readiness", 503, readiness).await;
    zklb_testkit::greeted(forwarder.port).await.unwrap();
    assert!(forwarder.exit().await.success());
}
