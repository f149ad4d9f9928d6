//! Events delivered from an outbox table to another service: each takes effect once, and those of one key in order.
//! `docs/guides/transactions.md` is the guide.
//!
//! ```text
//! cargo run --bin outbox -- ship DIR          # the consumer; as many as you like
//! cargo run --bin outbox -- relay DIR         # likewise, and one of them is elected
//! cargo run --bin outbox -- amend DIR 1000    # changes 20 orders 1,000 times in all
//! ```
//!
//! Kill any of them at any time. The table `shipments` in `DIR/shipping.db` comes to equal `orders` in `DIR/orders.db`.

mod database;

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::{Parser, Subcommand};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use rusqlite::{OptionalExtension, Transaction};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};
use zklb_client::{Client, Config, Method, Service, Session};
use zklb_election::{Election, Locks};
use zklb_server::{Concurrent, Rejection, Request, Server, Typed, stop_signal};

use crate::database::Database;

const ORDERS: &str = "
    CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, version INTEGER NOT NULL, items TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS outbox (order_id INTEGER, version INTEGER, item TEXT NOT NULL, PRIMARY KEY (order_id, version))";
const SHIPPING: &str = "CREATE TABLE IF NOT EXISTS shipments (id INTEGER PRIMARY KEY, version INTEGER NOT NULL, items TEXT NOT NULL)";
/// How many keys are delivered at once.
const CONCURRENCY: usize = 16;
const POLL: Duration = Duration::from_millis(100);
const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// An item was added to an order. The order is the key, and its versions count up from 1.
#[derive(Clone, Serialize, Deserialize)]
struct ItemAdded {
    order: i64,
    version: i64,
    item: String,
}

impl Method for ItemAdded {
    type Reply = ();

    fn is_idempotent(&self) -> bool {
        true
    }
}

/// Delivers changes of orders to a shipping service through an outbox table.
#[derive(Parser)]
#[command(name = "outbox")]
struct Flags {
    /// The ZooKeeper ensemble
    #[arg(
        long,
        env = "ZKLB_ZK",
        value_name = "HOSTS",
        default_value = "127.0.0.1:2181",
        global = true
    )]
    zk: String,
    #[command(subcommand)]
    role: Role,
}

#[derive(Subcommand)]
enum Role {
    /// Change orders COUNT times
    Amend { dir: PathBuf, count: u32 },
    /// Deliver the outbox, whenever elected
    Relay { dir: PathBuf },
    /// Serve the shipping service
    Ship { dir: PathBuf },
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Flags { zk, role } = Flags::parse();
    let zk = Config::new(zk.parse()?).session_timeout(Duration::from_secs(2)).shared();
    let shipping = Service::on(zk, "shipping")?;
    let open = |dir: PathBuf, file, schema| {
        fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
        Database::open(&dir.join(file), schema)
    };
    match role {
        Role::Amend { dir, count } => amend(open(dir, "orders.db", ORDERS)?, count).await,
        Role::Relay { dir } => relay(open(dir, "orders.db", ORDERS)?, shipping).await,
        Role::Ship { dir } => ship(open(dir, "shipping.db", SHIPPING)?, shipping).await,
    }
}

/// The producer. A change and its event are one transaction, so there is never one without the other.
async fn amend(orders: Database, count: u32) -> anyhow::Result<()> {
    let add_item = |db: &Transaction| {
        let order = fastrand::i64(1..=20);
        let item = fastrand::alphabetic().to_string();
        let amend = "INSERT INTO orders VALUES (?1, 1, ?2)
                     ON CONFLICT DO UPDATE SET version = version + 1, items = items || ?2 RETURNING version";
        let version: i64 = db.query_row(amend, (order, &item), |row| row.get(0))?;
        Ok(db.execute("INSERT INTO outbox VALUES (?, ?, ?)", (order, version, item))?)
    };
    for _ in 0..count {
        orders.transaction(add_item).await?;
    }
    Ok(())
}

/// The relay. It is elected only to avoid duplicates: two relays at once, as after a pause, would do no harm.
async fn relay(orders: Database, shipping: Service) -> anyhow::Result<()> {
    let election =
        Election::new(&Locks::open(shipping.zookeeper().clone()), "/examples/outbox/relay")?;
    let client = Client::builder(shipping).timeout(Duration::from_secs(5)).build();
    loop {
        let leadership = election.campaign("").await?;
        println!("relaying");
        tokio::select! {
            () = leadership.lost() => {}
            Err(error) = deliver_all(&orders, &client) => eprintln!("resigning: {error:#}"),
        }
    }
}

/// Delivers the oldest event of several keys at once, and never two events of one key.
async fn deliver_all(orders: &Database, client: &Client) -> anyhow::Result<()> {
    let session = client.connect().await?;
    let mut busy = HashSet::new();
    let mut deliveries = FuturesUnordered::new();
    loop {
        for event in orders.transaction(oldest_of_each_key).await? {
            if busy.len() < CONCURRENCY && busy.insert(event.order) {
                deliveries.push(deliver(orders, &session, event));
            }
        }
        if deliveries.is_empty() {
            sleep(POLL).await;
        }
        let mut done = timeout(POLL, deliveries.next()).await.ok();
        while let Some(Some(order)) = done {
            busy.remove(&order?);
            done = deliveries.next().now_or_never();
        }
    }
}

fn oldest_of_each_key(db: &Transaction) -> anyhow::Result<Vec<ItemAdded>> {
    let mut query = db.prepare(
        "SELECT order_id, min(version), item FROM outbox GROUP BY order_id ORDER BY rowid",
    )?;
    let events = query.query_map((), |row| {
        Ok(ItemAdded { order: row.get(0)?, version: row.get(1)?, item: row.get(2)? })
    })?;
    Ok(events.collect::<Result<_, _>>()?)
}

/// Delivers one event, and returns its key. The event leaves the outbox only after its reply, so it is sent at least
/// once, and again after a crash.
async fn deliver(orders: &Database, session: &Session, event: ItemAdded) -> anyhow::Result<i64> {
    let ItemAdded { order, version, .. } = event;
    if let Err(error) = session.invoke(&event).await {
        eprintln!("version {version} of order {order} stays in the outbox: {error}");
        sleep(RETRY_PAUSE).await;
        return Ok(order);
    }
    let delete = "DELETE FROM outbox WHERE order_id = ? AND version = ?";
    orders.transaction(move |db| Ok(db.execute(delete, (order, version))?)).await?;
    Ok(order)
}

async fn ship(shipments: Database, shipping: Service) -> anyhow::Result<()> {
    let handler = Typed::new(move |event: ItemAdded, _: Request| {
        let shipments = shipments.clone();
        async move { Ok(shipments.transaction(move |db| apply(db, &event)).await??) }
    });
    let server = Server::builder().register(shipping).stateless(true).bind(0).await?;
    server.serve(move |_| Concurrent::new(handler.clone(), CONCURRENCY), stop_signal()?).await;
    Ok(())
}

/// The consumer. The effect and the version that records it are one transaction, so a duplicate is always known.
fn apply(
    db: &Transaction,
    ItemAdded { order, version, item }: &ItemAdded,
) -> anyhow::Result<Result<(), Rejection>> {
    let applied =
        db.query_row("SELECT version FROM shipments WHERE id = ?", [order], |row| row.get(0));
    let applied: i64 = applied.optional()?.unwrap_or(0);
    if *version <= applied {
        println!("version {version} of order {order} is a duplicate");
    } else if *version == applied + 1 {
        let append = "INSERT INTO shipments VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET version = ?2, items = items || ?3";
        db.execute(append, (order, version, item))?;
    } else {
        // A bad request does not count against this server's circuit breaker.
        return Ok(Err(Rejection::bad_request(format!("the next version is {}", applied + 1))));
    }
    Ok(Ok(()))
}
