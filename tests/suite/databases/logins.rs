//! Passwords and TLS, with the databases' own clients.

use std::fs;
use std::process::Command;

use zklb_testkit::databases::{Postgres, Redis, postgres_tool};
use zklb_testkit::{Cluster, Pki, Process, Signal, eventually};

use super::{Listener, drain, has_role, observe};

const PASSWORD: &str = "correct horse";

/// A client that reads its requests from stdin, and answers each with a line.
struct Console {
    process: Process,
    lines: usize,
}

impl Console {
    fn psql(port: u16, user: &str, password: &str, options: &str) -> Self {
        let mut psql = postgres_tool("psql", port);
        psql.env("PGPASSWORD", password)
            .args(["-XAtw", &format!("user={user} dbname=postgres {options}")]);
        Self { process: Process::spawn(&mut psql), lines: 0 }
    }

    async fn ask(&mut self, request: &str) -> String {
        self.process.write(&format!("{request}\n"));
        self.lines += 1;
        eventually("an answer", async || self.process.stdout().lines().count() >= self.lines).await;
        self.process.stdout().lines().last().unwrap().into()
    }

    async fn fails_with(mut self, cause: &str) {
        assert!(!self.process.exit().await.success());
        assert!(self.process.stderr().contains(cause), "{}", self.process.stderr());
    }
}

async fn assert_no_password(cluster: &Cluster, processes: impl IntoIterator<Item = &Process>) {
    let logs = String::from_iter(processes.into_iter().map(Process::stderr));
    assert!(!format!("{logs} {:?}", cluster.records().await).contains("horse"));
}

#[tokio::test]
async fn sessions_move_after_each_kind_of_postgres_login_with_tls_on_either_side() {
    let cluster = Cluster::shared().await;
    let pki = Pki::default();
    let mut primary = Postgres::primary().await;
    let users = format!(
        "create user scram password '{PASSWORD}'; create user monitor password '{PASSWORD}' in role pg_monitor;
        set password_encryption = md5; create user md5 password '{PASSWORD}'"
    );
    primary.run(&users).await;
    let rules = "host all,replication postgres all trust\nhost all md5 all md5\nhost all all all scram-sha-256\n";
    primary.write("pg_hba.conf", rules);
    for file in ["server.crt", "server.key"] {
        primary.write(file, &pki.read(file));
    }
    primary.configure("ssl = on");
    primary.stop(Signal::INT).await;
    primary.start().await;
    let replica = primary.replica().await;
    fs::write(pki.path("password"), format!("{PASSWORD}\r\n")).unwrap();
    fs::write(pki.path("passfile"), format!("*:*:*:scram:{PASSWORD}\n")).unwrap();
    let to_servers = pki.trust("database-tls");
    let check = format!(
        "--check-user monitor --check-password-file {} {to_servers}",
        pki.path("password").display()
    );
    let observers = observe(&cluster, "postgres", &[primary.port, replica.port], &check).await;
    has_role(&cluster, replica.port, "replica").await;

    let from_clients = pki.identity("listen-tls", "server");
    let verified = format!("sslmode=verify-full sslrootcert={}", pki.path("ca.crt").display());
    let passfile = format!("--passfile {}", pki.path("passfile").display());
    // The listener's flags, the client's user and options, and whether the server sees TLS.
    let cases = [
        (String::new(), "scram", "sslmode=disable", "f"),
        (passfile, "scram", "sslmode=disable", "f"),
        (to_servers.clone(), "md5", "", "t"),
        (from_clients.clone(), "scram", &verified, "f"),
        (format!("{to_servers} {from_clients}"), "scram", &verified, "t"),
        (String::new(), "scram", "", "t"),
    ];
    let whereabouts = "select current_user, inet_server_port(), ssl from pg_stat_ssl where pid = pg_backend_pid();";
    let mut sessions = Vec::new();
    for (flags, user, options, has_tls) in &cases {
        let listener =
            Listener::start(&cluster, "postgres", &format!("--role replica {flags}")).await;
        Console::psql(listener.port, user, "wrong", options)
            .fails_with("password authentication failed")
            .await;
        let mut psql = Console::psql(listener.port, user, PASSWORD, options);
        assert_eq!(psql.ask(whereabouts).await, format!("{user}|{}|{has_tls}", replica.port));
        sessions.push((listener, psql));
    }
    Console::psql(sessions[3].0.port, "scram", PASSWORD, "sslmode=disable")
        .fails_with("takes only TLS")
        .await;

    drain(&cluster, replica.port).await;
    let (passing, mut passed) = sessions.pop().unwrap();
    for ((listener, psql), (_, user, _, has_tls)) in sessions.iter_mut().zip(&cases) {
        let expected = format!("{user}|{}|{has_tls}", primary.port);
        eventually(&expected, async || psql.ask(whereabouts).await == expected).await;
        assert_no_password(&cluster, observers.iter().chain([&*listener.process])).await;
    }
    assert_eq!(passed.ask(whereabouts).await, format!("scram|{}|t", replica.port));
    assert_eq!(
        passing.connections().await[0]["pinned"],
        "its TLS ends at the server, not at the listener"
    );

    // Ctrl-C reaches a session that has moved, and one whose key the listener has never seen.
    for (psql, server) in [(&mut sessions[4].1, &primary), (&mut passed, &replica)] {
        psql.process.write("select pg_sleep(600);\n");
        let sleepers = "select count(*) from pg_stat_activity where wait_event = 'PgSleep'";
        eventually("a sleeping query", async || server.run(sleepers).await == "1").await;
        psql.process.signal(Signal::INT);
        psql.process.logs("canceling statement due to user request").await;
    }
}

#[tokio::test]
async fn a_redis_connection_moves_with_its_password_and_with_tls_on_both_sides() {
    let cluster = Cluster::shared().await;
    let pki = Pki::default();
    let [ca, certificate, key] =
        ["ca.crt", "server.crt", "server.key"].map(|it| pki.path(it).display().to_string());
    let config = format!(
        "port 0\ntls-port PORT\ntls-replication yes\ntls-auth-clients no\ntls-ca-cert-file {ca}\n\
         tls-cert-file {certificate}\ntls-key-file {key}\nrequirepass {PASSWORD:?}\nmasterauth {PASSWORD:?}"
    );
    let primary = Redis::primary(&config).await;
    let replica = primary.replica().await;
    let to_servers = pki.trust("database-tls");
    fs::write(pki.path("password"), "wrong horse").unwrap();
    let check = format!("--check-password-file {} {to_servers}", pki.path("password").display());
    let observers = observe(&cluster, "redis", &[primary.port, replica.port], &check).await;
    observers[0].logs("WRONGPASS").await;
    fs::write(pki.path("password"), PASSWORD).unwrap();
    has_role(&cluster, primary.port, "primary").await;
    has_role(&cluster, replica.port, "replica").await;

    let flags = format!("--role replica {to_servers} {}", pki.identity("listen-tls", "server"));
    let listener = Listener::start(&cluster, "redis", &flags).await;
    let mut command = Command::new("redis-cli");
    command
        .args(["--csv", "--tls", "--cacert", &ca, "-p", &listener.port.to_string()])
        .env("REDISCLI_AUTH", PASSWORD);
    let mut cli = Console { process: Process::spawn(&mut command), lines: 0 };
    cli.ask("client setname me").await;
    assert!(cli.ask("config get tls-port").await.contains(&replica.port.to_string()));
    drain(&cluster, replica.port).await;
    eventually("a move", async || {
        cli.ask("config get tls-port").await.contains(&primary.port.to_string())
    })
    .await;
    // redis-cli would have logged in again by itself, but would not have set its name.
    assert_eq!(cli.ask("client getname").await, "\"me\"");
    assert_no_password(&cluster, observers.iter().chain([&*listener.process])).await;
}
