//! `--agent-check`, as a real HAProxy hears it.

use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use zklb_localzk::free_port;
use zklb_testkit::{
    Cluster, Greeter, Program, Signal, Upgradable, eventually, eventually_eq, greeted,
};

async fn answer(port: u16) -> String {
    let mut line = String::new();
    TcpStream::connect(("127.0.0.1", port)).await.unwrap().read_to_string(&mut line).await.unwrap();
    line
}

async fn percent(port: u16) -> u8 {
    answer(port).await.split_once('%').unwrap().0.parse().unwrap()
}

/// Waits until six connections, all open at once, go to `ports` and to no other.
async fn sends_to(haproxy: &Program, ports: &[u16]) {
    let mut expected = ports.to_vec();
    expected.sort();
    eventually_eq("HAProxy's servers", expected, async || {
        let mut streams = Vec::new();
        for _ in 0..6 {
            streams.push(greeted(haproxy.port).await);
        }
        let mut used = Vec::from_iter(streams.iter().map(|it| it.as_ref().map_or(0, |it| it.0)));
        used.sort();
        used.dedup();
        used
    })
    .await;
}

#[tokio::test]
async fn haproxy_follows_drains_health_caps_and_restarts() {
    let cluster = Cluster::shared().await;
    let steady = Greeter::start().await;
    let program = Greeter::start().await;
    let port = program.port;
    let agent = free_port().unwrap();
    let flags = format!("--agent-check {agent} --check-interval 100ms --drain-timeout 1m");
    let mut observer = cluster.observe(port, &flags).await;
    let haproxy =
        Program::agent_checking(&[(steady.port, None), (port, Some(agent))], "100ms").await;
    let both = [steady.port, port];
    let one = [steady.port];
    assert_eq!(answer(agent).await, "100% ready up\n");
    sends_to(&haproxy, &both).await;

    for (command, ports) in [("drain --force", &one[..]), ("undrain", &both)] {
        cluster.zklb(&format!("{command} 127.0.0.1:{port}")).await.unwrap();
        sends_to(&haproxy, ports).await;
    }

    drop(program);
    sends_to(&haproxy, &one).await;
    let _program = Greeter::on("127.0.0.1", port).await;
    sends_to(&haproxy, &both).await;

    // The next process undoes the drain of the one that stopped.
    let direct = greeted(port).await.unwrap();
    observer.signal(Signal::TERM);
    sends_to(&haproxy, &one).await;
    drop(direct);
    assert!(observer.exit().await.success());
    let _observer = cluster.observe(port, &format!("{flags} --max-connections 8")).await;
    sends_to(&haproxy, &both).await;

    let mut direct = Vec::new();
    for _ in 0..8 {
        direct.push(greeted(port).await.unwrap());
    }
    eventually_eq("a full server's weight", 0, async || percent(agent).await).await;
    sends_to(&haproxy, &one).await;
}

#[tokio::test]
async fn direct_connections_lower_the_weight_and_an_upgrade_keeps_it() {
    let cluster = Cluster::shared().await;
    let busy = Greeter::start().await;
    let idle = Greeter::start().await;
    let [of_busy, of_idle] = [(); 2].map(|()| free_port().unwrap());
    let flags = format!("--observe {} --agent-check {of_busy}", busy.port);
    let mut observer = Upgradable::start(&cluster, "work-server", &flags).await;
    let _other = cluster.observe(idle.port, &format!("--agent-check {of_idle}")).await;

    let mut direct = Vec::new();
    eventually("a lower weight", async || {
        direct.push(greeted(busy.port).await.unwrap());
        percent(of_busy).await < 50
    })
    .await;
    observer.upgrade().await;
    let percents = [percent(of_busy).await, percent(of_idle).await];
    assert!(percents[0] < 75 && percents[1] == 100, "{percents:?}");

    direct.clear();
    eventually_eq("the weight", 100, async || percent(of_busy).await).await;
}
