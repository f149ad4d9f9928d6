//! Keys with one owner: what a request costs, how long a move pauses, and 100,000 of them.

use std::process::Command;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::time::sleep;
use zklb_client::{Client, Session};
use zklb_localzk::free_port;
use zklb_server::{Bytes, Failure, Key, Keyed, Request, Server, Service, stop_signal};
use zklb_testkit::procfs::resident;
use zklb_testkit::{Cluster, Process, Signal, eventually};

use crate::effort::{effort, rounds};
use crate::network::{far_host, far_service, far_zookeeper};
use crate::requests::pipelined;
use crate::sessions::free_ports_at_once;
use crate::table::{Table, quantile};

pub const ROLE: &str = "--serve-keys";
const AT_REST: Duration = Duration::from_secs(10);

struct Value {
    state: Bytes,
    has_moved: bool,
}

impl Keyed for Value {
    async fn save(&mut self) -> Result<Bytes, Failure> {
        Ok(self.state.clone())
    }
}

/// An empty request asks whether the key came with its state. Any other is echoed, under the key's lock if there is one.
async fn answer(key: Option<Key<Value>>, request: Request) -> Result<Bytes, Failure> {
    let Some(key) = key else { return Ok(request.into_payload()) };
    let value = key.lock().await?;
    Ok(if request.payload().is_empty() {
        vec![value.has_moved.into()].into()
    } else {
        request.into_payload()
    })
}

/// The process of one server, which takes sessions with and without keys. It keeps unused keys.
pub async fn serve(arguments: &[&str]) -> ! {
    let [zk, service, host, port, size] = arguments else { panic!("{arguments:?}") };
    let settings = Server::builder()
        .register(Service::new(zk, service).unwrap())
        .ip("127.0.0.1".parse().unwrap());
    let settings =
        settings.advertise(host.parse().unwrap(), None).key_idle_timeout(Duration::from_hours(1));
    let server = settings.bind(port.parse().unwrap()).await.unwrap();
    let size = size.parse().unwrap();
    let open = move |_, state: Option<Bytes>| async move {
        Ok(Value {
            has_moved: state.is_some(),
            state: state.unwrap_or_else(|| vec![7; size].into()),
        })
    };
    let keys = server.keys(open).unwrap();
    let new_handler = move |session: zklb_server::Session| {
        let joining = session.key().is_some().then(|| keys.join(&session));
        async move {
            let key = futures_util::future::OptionFuture::from(joining).await.transpose()?;
            Ok(move |request| answer(key.clone(), request))
        }
    };
    server.serve_with(new_handler, stop_signal().unwrap()).await;
    std::process::exit(0)
}

/// Starts a server whose keys have so many bytes of state, and returns it with its port.
async fn start(cluster: &Cluster, size: usize) -> (Process, u16) {
    let port = free_port().unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([ROLE, &far_zookeeper(cluster), &cluster.name]);
    let process =
        Process::spawn(command.args([far_host().to_string(), port.to_string(), size.to_string()]));
    cluster.reaches(port, "up").await;
    (process, port)
}

async fn join(client: &Client, key: usize) -> Session {
    client.with_key(format!("key-{key}")).connect().await.unwrap()
}

pub async fn requests() -> Table {
    let mut table = Table::new(
        "64 bytes each way, 50 sessions, one server; a keyed request locks one of 10 keys",
    );
    let cluster = Cluster::start(1).await;
    let _server = start(&cluster, 0).await;
    let client = &Client::new(cluster.service());
    let mut kinds = ["plain", "keyed"];
    for _ in rounds(20) {
        for (measure, depth) in
            [("requests a second", 1), ("requests a second, pipelined 64 deep", 64)]
        {
            for kind in kinds {
                let open = async |number: usize| match kind {
                    "plain" => client.connect().await.unwrap(),
                    _ => join(client, number % 10).await,
                };
                table.add(measure, kind, pipelined(join_all((0..50).map(open)).await, depth).await);
            }
        }
        kinds.reverse();
    }
    table
}

/// ZooKeeper and the other server are as far away as the clients are.
pub async fn moves() -> Table {
    let mut table = Table::new(
        "one key with five sessions, each with a call always under way, in a rolling restart",
    );
    for (size, name) in [(40 << 10, "40 KiB of state"), (1 << 20, "1 MiB of state")] {
        let cluster = Cluster::start(1).await;
        let mut owner = start(&cluster, size).await;
        let client = Client::new(far_service(&cluster));
        let sessions = join_all([0; 5].map(|key| join(&client, key))).await;
        for _ in rounds(15) {
            let (mut old, _) = std::mem::replace(&mut owner, start(&cluster, size).await);
            let time_calls = async |session: &Session| {
                let mut times = Vec::new();
                while times.len() < 20 || session.server().unwrap().port() != owner.1 {
                    let began = Instant::now();
                    session.call("x").await.unwrap();
                    times.push(began.elapsed().as_secs_f64() * 1e3);
                }
                times
            };
            old.signal(Signal::TERM);
            let times = join_all(sessions.iter().map(time_calls)).await.concat();
            table.add("the longest call, ms", name, quantile(&times, 1.0));
            table.add("the median call, ms", name, quantile(&times, 0.5));
            assert_eq!(sessions[0].call("").await.unwrap(), [1][..]);
            assert!(old.exit().await.success());
        }
    }
    table
}

/// One key in six has a session, since a process may have too few descriptors for more.
pub async fn scale() -> Table {
    let keys = effort(100_000, 10_000);
    let mut table =
        Table::new(format!("{keys} keys of 1 KiB on 8 servers, of which a sixth have a session"));
    free_ports_at_once();
    let cluster = Cluster::start(1).await;
    let mut servers = join_all([(); 8].map(|()| start(&cluster, 1024))).await;
    let client =
        &Client::builder(cluster.service()).connect_timeout(Duration::from_secs(60)).build();
    let requests_at_rest = async || {
        // Every server sweeps once within 30 s of a change.
        sleep(effort(3 * AT_REST, AT_REST)).await;
        let before = cluster.metric("zk_packets_received").await;
        sleep(AT_REST).await;
        (cluster.metric("zk_packets_received").await - before) as f64 / AT_REST.as_secs_f64()
    };
    let memory = |servers: &[(Process, u16)]| {
        servers.iter().map(|(it, _)| resident(it) as f64 / 1024.0).sum::<f64>()
    };
    let plain =
        stream::iter(0..keys / 6).map(|_| client.connect()).buffered(64).collect::<Vec<_>>().await;
    table.add(
        "requests to ZooKeeper a second, at rest",
        "as many sessions, no keys",
        requests_at_rest().await,
    );
    let before = memory(&servers);
    drop(plain);

    let began = Instant::now();
    let visit = async |key| {
        let session = join(client, key).await;
        (key, session.server().unwrap().port(), (key % 6 == 0).then_some(session))
    };
    let owned: Vec<_> = stream::iter(0..keys).map(visit).buffer_unordered(64).collect().await;
    table.add("new keys a second", "zklb", keys as f64 / began.elapsed().as_secs_f64());
    table.add("requests to ZooKeeper a second, at rest", "with the keys", requests_at_rest().await);
    table.add(
        "KiB of the servers' memory for each key",
        "zklb",
        (memory(&servers) - before) / keys as f64,
    );

    let (mut stopped, port) = servers.remove(0);
    let moved = Vec::from_iter(owned.iter().filter(|it| it.1 == port).map(|it| it.0));
    let began = Instant::now();
    stopped.signal(Signal::TERM);
    assert!(stopped.exit().await.success());
    table.add("seconds from SIGTERM to a server's exit", "zklb", began.elapsed().as_secs_f64());
    let has_state = async |key: &usize| join(client, *key).await.call("").await.unwrap() == [1][..];
    let kept = stream::iter(&moved)
        .map(has_state)
        .buffered(64)
        .filter(|it| std::future::ready(*it))
        .count()
        .await;
    table.add("its keys", "in all", moved.len() as f64);
    table.add("its keys", "moved with their state", kept as f64);

    let (killed, port) = servers.remove(0);
    let is_on = |session: &Session| session.server().is_none_or(|it| it.port() == port);
    let held = Vec::from_iter(owned.iter().filter_map(|it| it.2.as_ref()).filter(|it| is_on(it)));
    let began = Instant::now();
    killed.signal(Signal::KILL);
    eventually("its sessions to be back", async || !held.iter().any(|it| is_on(it))).await;
    let measure = "seconds after SIGKILL, with a session timeout of 6 s";
    table.add(measure, "its sessions are back", began.elapsed().as_secs_f64());
    stream::iter(owned.iter().filter(|it| it.1 == port))
        .for_each_concurrent(64, async |it| drop(join(client, it.0).await))
        .await;
    table.add(measure, "all its keys are open again", began.elapsed().as_secs_f64());
    table
}
