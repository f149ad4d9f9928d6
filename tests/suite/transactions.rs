//! The examples of transactions across services, judged by their databases.

use std::path::Path;

use rusqlite::Connection;
use rusqlite::types::FromSql;
use tempfile::TempDir;
use zklb_testkit::{Cluster, Process, Signal, eventually, eventually_eq};

#[expect(unreachable_pub, reason = "the examples share it as it is")]
#[path = "../../examples/database.rs"]
mod database;

fn ask<T: FromSql>(file: &Path, query: &str) -> T {
    Connection::open(file).unwrap().query_row(query, (), |row| row.get(0)).unwrap()
}

#[tokio::test]
async fn the_examples_databases_sync_every_commit() {
    /// SQLite's number for `FULL`.
    const FULL: i64 = 2;
    let data = TempDir::new().unwrap();
    let database = database::Database::open(&data.path().join("money.db"), "").unwrap();
    let level = database
        .transaction(|db| Ok(db.query_row("PRAGMA synchronous", (), |row| row.get::<_, i64>(0))?));
    assert_eq!(level.await.unwrap(), FULL);
}

#[tokio::test]
async fn a_thousand_transfers_keep_the_books_straight_through_kills_at_every_step_and_a_pause() {
    let cluster = Cluster::start(1).await;
    let data = TempDir::new().unwrap();
    let mut transfer = Process::spawn(cluster.command("transfer", "--data").arg(data.path()));
    assert!(transfer.exit().await.success());

    let said = transfer.stdout();
    for bank in ["bank-a", "bank-b"] {
        for (moment, phase) in ["before", "after"]
            .into_iter()
            .flat_map(|it| [(it, "try"), (it, "confirm"), (it, "cancel")])
        {
            assert!(
                said.contains(&format!("{bank} is killed {moment} it commits a {phase}")),
                "{said}"
            );
        }
    }
    for event in [
        "coordinator is killed",
        "coordinator is paused",
        "comes after its cancel",
        "the journal refuses",
    ] {
        assert!(said.contains(event), "no {event:?} in {said}");
    }

    let books = Connection::open(data.path().join("journal.db")).unwrap();
    for bank in ["a", "b"] {
        books
            .execute(
                &format!("ATTACH ? AS {bank}"),
                [data.path().join(format!("bank-{bank}.db")).to_str()],
            )
            .unwrap();
    }
    let number = |query: &str| books.query_row(query, (), |row| row.get::<_, i64>(0)).unwrap();
    let accounts = "(SELECT * FROM a.accounts UNION ALL SELECT * FROM b.accounts)";
    assert_eq!(number(&format!("SELECT sum(balance) FROM {accounts}")), 100_000);
    assert_eq!(number(&format!("SELECT count(*) FROM {accounts} WHERE reserved != 0")), 0);
    assert_eq!(
        number("SELECT count(*) FROM transfers WHERE state IN ('confirmed', 'cancelled')"),
        1000
    );
    assert!(number("SELECT count(*) FROM transfers WHERE state = 'confirmed'") > 500);
    for (bank, sign) in [("a", '+'), ("b", '-')] {
        let moved = format!(
            "SELECT total(amount) FROM transfers WHERE state = 'confirmed' AND account_{bank} = it.id"
        );
        assert_eq!(
            number(&format!(
                "SELECT count(*) FROM {bank}.accounts it WHERE balance != 1000 {sign} ({moved})"
            )),
            0
        );
    }
}

#[tokio::test]
async fn an_outbox_takes_effect_once_and_in_order_though_relays_and_consumers_are_killed() {
    let cluster = Cluster::start(1).await;
    let data = TempDir::new().unwrap();
    let run = |words| Process::spawn(cluster.command("outbox", words).current_dir(&data));
    let orders = data.path().join("orders.db");
    let shipping = data.path().join("shipping.db");
    let left = || ask::<i64>(&orders, "SELECT count(*) FROM outbox");
    assert!(run("amend . 2000").exit().await.success());
    let sent_again = "INSERT OR IGNORE INTO outbox SELECT id, 1, substr(items, 1, 1) FROM orders";

    let mut relay = run("relay .");
    let mut consumer = run("ship .");
    for round in 0..4 {
        let before = left();
        eventually("some deliveries", async || left() <= (before - 100).max(0)).await;
        let (victim, words) =
            if round % 2 == 0 { (&mut consumer, "ship .") } else { (&mut relay, "relay .") };
        victim.signal(Signal::KILL);
        *victim = run(words);
    }
    assert!(run("amend . 200").exit().await.success());
    eventually_eq("the outbox", 0, async || left()).await;
    // As from a relay that has been paused since the start.
    Connection::open(&orders).unwrap().execute(sent_again, ()).unwrap();
    consumer.prints("version 1 of order 20 is a duplicate").await;
    eventually_eq("the outbox", 0, async || left()).await;

    let all = |table| {
        format!(
            "SELECT group_concat(id || ' ' || version || ' ' || items ORDER BY id) FROM {table}"
        )
    };
    assert_eq!(ask::<String>(&shipping, &all("shipments")), ask::<String>(&orders, &all("orders")));
    assert_eq!(ask::<i64>(&shipping, "SELECT sum(length(items)) FROM shipments"), 2200);
}
