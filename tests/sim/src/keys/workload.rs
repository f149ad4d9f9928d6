//! Keys whose value is a counter. Requests and a task of the key's own add to it, and each new value is pushed to all.
//! A ledger outside the network stands for the application's fenced store, and checks what everybody sees.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::sleep;
use zklb_client::{Client, Event, Service};
use zklb_server::{Builder, Bytes, Failure, Key, Keyed, Server, Session};

use crate::{Cluster, Host, SimServer};

const TICK: Duration = Duration::from_millis(150);
const PAUSE: Duration = Duration::from_millis(300);

#[derive(Default)]
pub struct Ledger {
    /// For each key, the highest token that has opened it, and its counter.
    store: BTreeMap<String, (u64, u64)>,
    pub costs: Costs,
    /// How often a key has been opened with the state of its last owner.
    pub moves: u32,
    /// The sessions that have had the push of an edit of their own.
    pub served: BTreeSet<zklb_client::SessionId>,
    pub violations: Vec<String>,
}

/// What may happen only in an unplanned step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Costs {
    pub opened_without_state: u32,
    pub failed_calls: u32,
    pub catch_ups: u32,
    pub lost_servers: u32,
}

impl Ledger {
    pub(super) fn note(&mut self, violation: String) {
        self.violations
            .push(format!("at {:?}: {violation}", turmoil::sim_elapsed().unwrap_or_default()));
    }
}

type Shared = Arc<Mutex<Ledger>>;

struct Counter(u64);

impl Keyed for Counter {
    async fn save(&mut self) -> Result<Bytes, Failure> {
        Ok(encode(self.0))
    }
}

fn encode(count: u64) -> Bytes {
    Bytes::from_owner(count.to_be_bytes())
}

fn decode(bytes: &[u8]) -> u64 {
    u64::from_be_bytes(bytes.try_into().unwrap())
}

async fn open(key: Key<Counter>, state: Option<Bytes>, shared: Shared) -> Result<Counter, Failure> {
    let mut ledger = shared.lock().unwrap();
    let (token, stored) = *ledger.store.entry(key.name().into()).or_default();
    // A server may have been paused since its claim.
    if key.token() < token {
        return Err("fenced".into());
    }
    ledger.store.insert(key.name().into(), (key.token(), stored));
    match state.map(|state| decode(&state)) {
        Some(count) if count == stored && key.token() > token => ledger.moves += 1,
        Some(count) => {
            ledger.note(format!("{key:?} came with {count}, after {stored} under {token}"))
        }
        None => ledger.costs.opened_without_state += 1,
    }
    drop(ledger);
    spawn_local(async move {
        while add(&key, &shared).await.is_ok() {
            sleep(TICK).await;
        }
    });
    Ok(Counter(stored))
}

async fn add(key: &Key<Counter>, ledger: &Shared) -> Result<Bytes, Failure> {
    let mut counter = key.lock().await?;
    let is_latest = |ledger: &Ledger| ledger.store[key.name()].0 == key.token();
    if let Ok(mut ledger) = ledger.lock()
        && !is_latest(&ledger)
    {
        ledger.note(format!("{key:?} was locked after a later owner had opened it"));
    }
    sleep(Duration::from_millis(fastrand::u64(..8))).await;
    let mut ledger = ledger.lock().unwrap();
    if !is_latest(&ledger) {
        return Err("fenced".into());
    }
    counter.0 += 1;
    let (_, before) = ledger.store.insert(key.name().into(), (key.token(), counter.0)).unwrap();
    if counter.0 != before + 1 {
        ledger.note(format!("{key:?} wrote {} over {before}", counter.0));
    }
    counter.broadcast(encode(counter.0))?;
    Ok(encode(counter.0))
}

/// Starts a server of counters.
pub fn serve(cluster: &Cluster, settings: Builder, ledger: &Shared) -> SimServer {
    let ledger = ledger.clone();
    SimServer::running(cluster.host("server"), settings, move |server: Server, stop| {
        let (for_open, ledger) = (ledger.clone(), ledger.clone());
        let keys = server.keys(move |key, state| open(key, state, for_open.clone())).unwrap();
        let new_handler = move |session: Session| {
            let (joining, ledger) = (keys.join(&session), ledger.clone());
            async move {
                let key = joining.await?;
                Ok(move |_| {
                    let (key, ledger) = (key.clone(), ledger.clone());
                    async move { add(&key, &ledger).await }
                })
            }
        };
        server.serve_with(new_handler, stop.cancelled_owned())
    })
}

/// Starts a client with one session for each of `keys`.
pub fn edit(cluster: &Cluster, service: Service, keys: &[String], ledger: &Shared) -> Host {
    let (host, keys, ledger) = (cluster.host("client"), keys.to_vec(), ledger.clone());
    host.start(async move {
        let client = Client::builder(service).heartbeat(Duration::from_secs(1)).build();
        futures_util::future::join_all(keys.iter().map(|key| hold(&client, key, &ledger))).await;
    });
    host
}

async fn hold(client: &Client, key: &str, ledger: &Shared) {
    let (session, mut events) = client.with_key(key).connect_with_events().await.unwrap();
    let acknowledged = std::cell::Cell::new(0);
    let call = async {
        loop {
            match session.call("").await.map(|reply| decode(&reply)) {
                Ok(count) if count <= acknowledged.replace(count) => {
                    ledger.lock().unwrap().note(format!("{key} has gone back to {count}"))
                }
                Ok(_) => {}
                Err(_) => ledger.lock().unwrap().costs.failed_calls += 1,
            }
            sleep(PAUSE.mul_f64(2.0 * fastrand::f64())).await;
        }
    };
    let follow = async {
        let mut last = None;
        let mut counted = 0;
        while let Some(event) = events.recv().await {
            let mut ledger = ledger.lock().unwrap();
            match event {
                Event::Push(count) => {
                    let count = decode(&count);
                    if let Some(last) = last.replace(count).filter(|last| count != last + 1) {
                        ledger.note(format!("a session of {key} was pushed {count} after {last}"));
                    }
                    if (counted + 1..=count).contains(&acknowledged.get()) {
                        counted = acknowledged.get();
                        ledger.served.insert(session.id());
                    }
                }
                Event::CatchUp => {
                    last = None;
                    ledger.costs.catch_ups += 1;
                }
                Event::Lost { .. } => ledger.costs.lost_servers += 1,
                _ => {}
            }
        }
    };
    tokio::select! {
        () = call => {}
        () = follow => panic!("the session of {key} has ended: {}", session.closed().await),
    }
}
