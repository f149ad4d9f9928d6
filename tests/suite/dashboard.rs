//! `zklb dashboard`, in a real browser.

use futures_util::future::join_all;
use serde_json::json;
use zklb_localzk::free_port;
use zklb_testkit::http::{get, metric};
use zklb_testkit::{
    Browser, Cluster, Process, Program, Signal, WorkServer, eventually, eventually_eq,
};

async fn open(cluster: &Cluster) -> (Process, u16, Browser) {
    let port = free_port().unwrap();
    let mut command = cluster.command("zklb", &format!("dashboard --listen {port}"));
    let dashboard = Process::spawn(command.env_remove("ZKLB_SERVICE"));
    dashboard.prints(&format!("http://127.0.0.1:{port}/")).await;
    let browser = Browser::open(port).await;
    browser.shows("#freshness", "Live").await;
    (dashboard, port, browser)
}

#[tokio::test]
async fn the_page_follows_a_failover_and_says_when_its_data_is_old() {
    let mut cluster = Cluster::start(1).await;
    let (mut dashboard, port, page) = open(&cluster).await;
    page.shows("#nothing", "No server has registered").await;

    cluster.session_timeout = "3s";
    let mut servers = cluster.servers(3).await;
    let _holder = cluster.runner(30, "--rate 0");
    let sessions = async || {
        let counts = page.texts("tr:not(.missing) td.sessions").await;
        Vec::<u32>::from_iter(counts.iter().map(|n| n.parse().unwrap()))
    };
    let shows_the_counts_of = async |servers: &[WorkServer]| {
        eventually("the table to match the servers", async || {
            let counts = join_all(servers.iter().map(WorkServer::count)).await;
            counts.iter().sum::<u32>() == 30 && sessions().await == counts
        })
        .await;
    };
    shows_the_counts_of(&servers).await;

    let orphans = servers[0].count().await;
    let victim = servers.remove(0).address();
    shows_the_counts_of(&servers).await;
    page.shows("li", &format!("{victim} was lost, last seen with {orphans} sessions")).await;
    page.shows("#findings li", &format!("{victim} was lost")).await;
    assert_eq!(page.texts("tr.missing .endpoint").await, [victim.to_string()]);
    assert_eq!(page.texts("#timeline li").await.len(), 4);
    assert_eq!((page.texts("svg path").await.len(), page.texts("svg .lost").await.len()), (3, 1));

    let leaver = cluster.server("").await;
    page.shows("li", &format!("{} joined", leaver.address())).await;
    leaver.signal(Signal::TERM);
    page.shows("li", &format!("{} left", leaver.address())).await;
    eventually_eq("the sessions", 30, async || sessions().await.iter().sum::<u32>()).await;
    let last = sessions().await;

    cluster.ensemble.nodes_mut()[0].kill();
    page.shows(".stale #freshness", "s old: no ZooKeeper answers").await;
    assert_eq!((sessions().await, get(port, "/readyz").await.0), (last, 503));
    cluster.ensemble.revive().await.unwrap();
    page.shows("#freshness", "Live").await;
    assert_eq!(page.errors().await, json!([]));

    dashboard.signal(Signal::TERM);
    assert!(dashboard.exit().await.success());
    page.shows(".stale #freshness", "the dashboard does not answer").await;
}

#[tokio::test]
async fn text_from_zookeeper_stays_text_and_is_readable_in_light_and_dark() {
    let mut cluster = Cluster::chrooted().await;
    let (_dashboard, _, page) = open(&cluster).await;
    let markup = "<img src=x onerror=document.title=1>";
    for name in [markup, "__proto__"] {
        cluster.name = name.into();
        cluster
            .put_record(markup, json!({ "address": "db", "port": 1, "zklb": { "zone": markup } }))
            .await;
        page.shows("h2", name).await;
    }
    assert_eq!(page.texts(".zone").await, [markup, markup]);
    assert_eq!(page.eval("[document.images.length, document.title]").await, json!([0, "zklb"]));
    assert_eq!(page.errors().await, json!([]));

    // WCAG's contrast ratio, for the worst of the colours of text on either background.
    let contrast = r"(() => {
        const luminance = (name) => {
            document.head.style.color = `var(--${name})`;
            const [r, g, b] = getComputedStyle(document.head).color.match(/\d+/g)
                .map((part) => ((part / 255 + 0.055) / 1.055) ** 2.4);
            return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
        };
        const ratios = ['ink', 'quiet', 'good', 'warn', 'bad'].map(luminance).flatMap((text) =>
            ['page', 'card'].map(luminance).map((back) => Math.max(text / back, back / text)));
        return [Math.min(...ratios), luminance('page') < 0.5];
    })()";
    for scheme in ["light", "dark"] {
        page.prefer(scheme).await;
        let found = page.eval(contrast).await;
        assert!(found[0].as_f64().unwrap() >= 4.5 && found[1] == (scheme == "dark"), "{found}");
    }
}

#[tokio::test]
async fn a_large_fleet_shows_its_trouble_first_and_can_be_filtered() {
    let cluster = Cluster::start(1).await;
    for (service, server) in (0..50).flat_map(|service| (0..6).map(move |server| (service, server)))
    {
        let connections = if (service, server) == (37, 2) { 400 } else { 100 };
        let zklb = json!({ "protocol": "zklb/1", "connections": connections, "revision": 1 });
        let record =
            json!({ "address": format!("host-{service}-{server}"), "port": 1, "zklb": zklb });
        cluster
            .put_record_in(&format!("/services/app-{service:02}"), &format!("id-{server}"), record)
            .await;
    }
    cluster.put_record_in("/services/legacy", "id", json!({ "address": "old", "port": 1 })).await;
    cluster.put_record_in("/services", "retired", json!({})).await;

    let (_dashboard, port, page) = open(&cluster).await;
    page.shows("#summary", "51 services, 301 servers").await;
    page.shows("#findings", "host-37-2:1 has 400 sessions, where its share is 150").await;
    page.shows("#dead", "1 service with no server").await;
    assert_eq!((page.texts(".tile").await.len(), page.texts(".cells i").await.len()), (51, 301));
    assert_eq!(page.texts("#services .name").await[0], "app-37");

    for (filter, endpoint, sessions) in
        [("HOST-12-4", "host-12-4:1", "100"), ("legacy", "old:1", "unknown")]
    {
        let typing = format!("filter.value = '{filter}', filter.dispatchEvent(new Event('input'))");
        page.eval(&format!("({typing})")).await;
        eventually_eq("the rows", [endpoint, sessions], async || {
            page.texts(".endpoint, td.sessions").await
        })
        .await;
    }
    assert_eq!(page.errors().await, json!([]));

    let metrics = get(port, "/metrics").await.1;
    let sessions = r#"zklb_fleet_server_sessions{server="host-37-2:1",service="app-37"} 400"#;
    assert!(
        metrics.contains(sessions) && !metrics.contains(r#"sessions{server="old:1""#),
        "{metrics}"
    );
}

#[tokio::test]
async fn a_crashed_program_is_the_first_thing_on_the_page_and_is_in_the_metrics() {
    let cluster = Cluster::chrooted().await;
    let redises = [Program::redis().await, Program::redis().await];
    let _observer = cluster.observe(redises[0].port, "--check-interval 100ms").await;
    let forwarder = cluster.forward(redises[1].port, "").await;
    let (_dashboard, port, page) = open(&cluster).await;
    page.shows(".endpoint", &redises[1].address()).await;
    page.shows(".state", &format!("up, forwarded at {}", forwarder.address())).await;

    let victim = redises[0].address();
    redises[0].signal(Signal::KILL);
    page.shows("#findings li:first-child", &format!("{victim} is DOWN since ")).await;
    page.shows("#findings li:first-child [data-mood=bad]", ": it refuses connections").await;
    page.shows("#timeline li", &format!("{victim} went down (it refuses connections)")).await;
    assert_eq!(
        page.texts("tbody tr.down:first-child :is(.endpoint, .state)").await,
        [&victim, "DOWN, observed"]
    );
    assert_eq!(page.errors().await, json!([]));

    let labels = [r#"cause="it refuses connections""#, &format!(r#"server="{victim}""#)];
    assert!(metric(port, "zklb_fleet_server_down_since_seconds", &labels).await > 1e9);
    assert_eq!(metric(port, "zklb_fleet_servers", &[r#"state="down""#]).await, 1.0);
    assert_eq!(metric(port, "zklb_fleet_server_draining", &[]).await, 0.0);
}
