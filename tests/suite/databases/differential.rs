//! Seeded random requests get the same answers directly, and through a listener that moves their session at every
//! chance.
//!
//! One writable server is listed under two addresses, as if it were two replicas. Listing each in turn as lagging has
//! the listener move every session that it can, between any two requests.

use fastrand::Rng;
use futures_util::future::join_all;
use serde_json::json;
use zklb_testkit::databases::{Postgres, PostgresClient, Redis, RedisClient, message};
use zklb_testkit::{Cluster, eventually};

use super::Listener;

const SESSIONS: u64 = 12;
const STEPS: usize = 40;

struct Shuttle<'a> {
    listener: Listener<'a>,
    server: u16,
    history: serde_json::Value,
    turn: usize,
    /// How often a session has been found on the address that it was last sent to.
    moves: usize,
}

impl<'a> Shuttle<'a> {
    async fn start(cluster: &'a Cluster, protocol: &str, server: u16) -> Self {
        let listener = Listener::start(cluster, protocol, "--role replica").await;
        let history = json!({protocol: {"id": "any", "system": "any", "timeline": 1}});
        let mut shuttle = Self { listener, server, history, turn: 0, moves: 0 };
        shuttle.send_all_across(0).await;
        shuttle
    }

    /// Waits until each of `count` sessions has moved, or is pinned.
    async fn send_all_across(&mut self, count: usize) {
        self.turn += 1;
        let hosts = if self.turn.is_multiple_of(2) {
            ["127.0.0.1", "127.0.0.2"]
        } else {
            ["127.0.0.2", "127.0.0.1"]
        };
        for (host, is_lagging) in hosts.into_iter().zip([false, true]) {
            let replication = json!({"role": "replica", "history": self.history, "offset": 0, "lagging": is_lagging});
            let zklb = json!({"revision": 1, "replication": replication});
            let record = json!({"address": host, "port": self.server, "zklb": zklb});
            self.listener.cluster.put_record(&format!("{}-{host}", self.turn), record).await;
        }
        let mut moved = 0;
        eventually("every session to move or be pinned", async || {
            let connections = self.listener.connections().await;
            let has_moved =
                |it: &&serde_json::Value| it["server"].as_str().unwrap().starts_with(hosts[0]);
            moved = connections.iter().filter(has_moved).count();
            connections.iter().filter(|it| has_moved(it) || it["pinned"].is_string()).count()
                == count
        })
        .await;
        self.moves += moved;
    }
}

/// Each of these leaves or shows some state. `#` stands for a small number.
const STATEMENTS: &[&str] = &[
    "set app.tenant = '#'",
    "select set_config('app.other', '#', false)",
    "select hidden('#')",
    "do $$ begin execute 'set app.dynamic = #'; end $$",
    "begin; set app.tenant = 'undone'; rollback",
    "begin; set local app.local = '#'; commit",
    "reset app.tenant",
    "reset all",
    "discard all",
    "set search_path = s#, public",
    "set timezone = 'Etc/GMT+#'",
    "set datestyle = german",
    "set client_encoding = latin1",
    "set application_name = 'app #'",
    "set work_mem = '1#MB'",
    "set session characteristics as transaction isolation level serializable",
    "set default_transaction_read_only = on",
    "set role reader",
    "reset role",
    "set session authorization reader",
    "reset session authorization",
    "prepare p# (int) as select $1 + #, * from place",
    "prepare p# (int) as select $1, '2020-01-01 00:00'::timestamptz",
    "select nextval('own'); prepare p# (int) as select $1; discard sequences",
    "execute p# (1)",
    "deallocate p#",
    "deallocate all",
    "create temp table t# as select #; select 1",
    "select * from t#",
    "discard temp",
    "declare c# cursor with hold for select generate_series(1, 9)",
    "fetch c#",
    "close all",
    "listen own; notify own, '#'",
    "unlisten *",
    "select pg_try_advisory_lock(hashtext(current_setting('app.session')), #)",
    "select pg_advisory_unlock(hashtext(current_setting('app.session')), #)",
    "select nextval('own')",
    "select currval('own')",
    "select lastval()",
    "discard sequences",
    "begin",
    "commit",
    "rollback",
    "select 1 / 0",
];

/// What ends the state that pins a session, so that it is not pinned for good.
const RELEASE: &str = "rollback; close all; unlisten *; select pg_advisory_unlock_all(); discard temp; discard sequences";

const EVERYTHING: &str = "select current_user, session_user, '2020-01-01 00:00Z'::timestamptz, chr(233),
    array(select current_setting('app.' || name, true) from unnest('{tenant,other,hidden,dynamic,local,bound,session}'::text[]) name),
    array(select name || '=' || setting from pg_settings where source in ('session', 'client') and name !~ '^transaction_' order by 1),
    array(select name from pg_prepared_statements order by 1)";

async fn take_postgres_step(client: &mut PostgresClient, session: u64, mut rng: Rng) {
    let number = rng.u8(1..3).to_string();
    let name = if rng.bool() { String::new() } else { format!("n{number}") };
    match rng.u8(..20) {
        0 => drop(client.parse(&name, &format!("select $1::int + {number}, * from place")).await),
        1 => drop(client.parse(&name, "select set_config($1, 'bound', false)").await),
        2 => drop(client.parse(&name, "not sql").await),
        3 => drop(client.execute(&name, &["app.bound"]).await),
        4 | 5 => drop(client.execute(&name, &["1"]).await),
        6 => {
            // The server ignores the first Sync, unless the COPY fails before it reads anything.
            client.parse("", "copy public.sink from stdin").await;
            client.execute("", &[]).await;
            if client.transcript.last().is_some_and(|it| it.starts_with('G')) {
                let data = message(b'd', &[if rng.bool() { b"1\n" } else { b"x\n" }]);
                client.send(&[data, message(b'c', &[]), message(b'S', &[])].concat()).await;
                client.answer().await;
            }
        }
        7..=9 => drop(client.query(RELEASE).await),
        10..=12 => drop(client.query(EVERYTHING).await),
        _ => {
            let sql = rng.choice(STATEMENTS).unwrap().replace('#', &number);
            client
                .query(&sql.replace("own", &format!("own{session}")).replace("'own", "'public.own"))
                .await;
        }
    }
}

#[tokio::test]
async fn postgres_gives_the_same_answers_to_a_session_that_moves_at_every_chance() {
    let cluster = Cluster::shared().await;
    let server = Postgres::primary().await;
    server.run("create role reader").await;
    let sequences = String::from_iter((0..SESSIONS).map(|it| format!("create sequence own{it};")));
    let setup = format!(
        "{sequences} create table sink (a int); create view place as select 'public' a;
        create schema s1 create view place as select 's1' a; create schema s2 create view place as select 's2' a;
        create function hidden(text) returns text language sql as $$ select set_config('app.hidden', $1, false) $$"
    );
    for database in ["direct", "moved"] {
        server.run(&format!("create database {database}")).await;
        let mut client =
            PostgresClient::connect_with(server.port, &[("database", database)]).await.unwrap();
        assert_eq!(client.query(&setup).await, "");
    }
    let mut shuttle = Shuttle::start(&cluster, "postgres", server.port).await;
    let mut pairs = Vec::new();
    for session in 0..SESSIONS {
        let options = format!("-c app.session={session}");
        let connect = async |port, database| {
            PostgresClient::connect_with(port, &[("database", database), ("options", &options)])
                .await
                .unwrap()
        };
        let clients =
            [connect(server.port, "direct").await, connect(shuttle.listener.port, "moved").await];
        pairs.push((session, Rng::with_seed(seed() + session), clients));
    }
    for step in 0..=STEPS {
        join_all(pairs.iter_mut().map(async |(session, rng, clients)| {
            let rng = rng.fork();
            for client in &mut *clients {
                match step {
                    STEPS => drop(client.query(EVERYTHING).await),
                    _ => take_postgres_step(client, *session, rng.clone()).await,
                }
            }
            assert_eq!(
                clients[1].transcript, clients[0].transcript,
                "session {session}, step {step}"
            );
        }))
        .await;
        shuttle.send_all_across(SESSIONS as usize).await;
    }
    assert!(shuttle.moves > SESSIONS as usize * STEPS * 2 / 3, "only {} moves", shuttle.moves);
}

/// `#` stands for a small number, and `@` for the session's own key.
const COMMANDS: &[&str] = &[
    "SELECT #",
    "SELECT 99",
    "AUTH user# secret",
    "AUTH user# wrong",
    "AUTH default any",
    "HELLO 2 SETNAME hello#; CLIENT GETNAME",
    "HELLO 3 AUTH user# secret; ACL WHOAMI",
    "HELLO 4",
    "CLIENT SETNAME name#",
    "CLIENT NO-EVICT on",
    "CLIENT TRACKING on OPTIN; CLIENT GETREDIR",
    "CLIENT TRACKING off",
    "RESET",
    "SET @ #",
    "INCR @; GET @",
    "HSET @h a #; HGETALL @h",
    "RPUSH @l #; BLPOP @l 1",
    "MULTI",
    "MULTI; INCR @; EXEC",
    "EXEC",
    "DISCARD",
    "WATCH @",
    "UNWATCH",
    "EVAL return~redis.call('get',KEYS[1]) 1 @",
    "SCRIPT LOAD return~1; EVALSHA e0e1f9fabfc9d4800c877a703b823ac0578ff8db 0",
    "NO-SUCH-COMMAND",
    "DISCARD; UNWATCH; CLIENT TRACKING off",
    "DISCARD; UNWATCH; CLIENT TRACKING off",
    "DISCARD; UNWATCH; CLIENT TRACKING off",
];

#[tokio::test]
async fn redis_gives_the_same_answers_to_a_connection_that_moves_at_every_chance() {
    let cluster = Cluster::shared().await;
    let users = "user user1 on >secret ~* &* +@all\nuser user2 on >secret ~* &* +@all -incr";
    let [direct, moved] = [Redis::primary(users).await, Redis::primary(users).await];
    let mut shuttle = Shuttle::start(&cluster, "redis", moved.port).await;
    let mut pairs = Vec::new();
    for session in 0..SESSIONS {
        let clients = [
            RedisClient::connect(direct.port).await,
            RedisClient::connect(shuttle.listener.port).await,
        ];
        pairs.push((Rng::with_seed(seed() + session), clients));
    }
    // HELLO tells the connection's id, which no server lets a client choose.
    let without_id = |replies: String| {
        let parts = replies.split(" id ").enumerate();
        String::from_iter(parts.map(|(index, part)| {
            if index == 0 { part } else { part.trim_start_matches(char::is_numeric) }
        }))
    };
    for step in 0..STEPS {
        for (session, (rng, [direct, moved])) in pairs.iter_mut().enumerate() {
            let commands = rng.choice(COMMANDS).unwrap().replace('#', &rng.u8(1..3).to_string());
            let commands = format!("ACL WHOAMI; CLIENT GETNAME; GET @; {commands}")
                .replace('@', &format!("key{session}"));
            let expected = without_id(direct.call(&commands).await);
            assert_eq!(
                without_id(moved.call(&commands).await),
                expected,
                "session {session}, step {step}: {commands}"
            );
        }
        shuttle.send_all_across(SESSIONS as usize).await;
    }
    assert!(shuttle.moves > SESSIONS as usize * STEPS * 2 / 3, "only {} moves", shuttle.moves);
}

/// The variable `SEED` gives other sequences.
fn seed() -> u64 {
    std::env::var("SEED").map_or(0, |seed| seed.parse::<u64>().unwrap() * SESSIONS)
}
