//! The guides to PostgreSQL and Redis, with the servers on one host and their clients on another.

use std::fs;

use zklb_testkit::{Host, Process, eventually};

use super::guide::Guide;
use super::quick_starts::{listen, on_two_hosts, register};

/// Runs the guide's observer on `server`, and both its listeners on `client`.
async fn follow(guide: &Guide, server: &Host, client: &Host) -> [Process; 3] {
    [
        register(server, &guide.command("work-server")).await,
        listen(client, &guide.command("# for writes")).await,
        listen(client, &guide.command("# for reads")).await,
    ]
}

#[tokio::test]
async fn postgres_and_no_password_is_asked_for_in_the_clear_from_another_host() {
    on_two_hosts(async |_, _, server, client| {
        let initdb = "initdb -D data --no-sync --no-locale --auth=trust --username=postgres";
        assert!(server.spawn_unprivileged(initdb).exit().await.success());
        let rules = "host all postgres 127.0.0.1/32 trust\nhost all clear all password\nhost all all all scram-sha-256\n";
        fs::write(server.folder().join("data/pg_hba.conf"), rules).unwrap();
        let settings = "-h 0.0.0.0 --unix_socket_directories= --dynamic_shared_memory_type=mmap";
        let postgres = server.spawn_unprivileged(&format!("postgres -D data -F {settings}"));
        postgres.logs("ready to accept connections").await;
        let users = "create user zklb password 'check' in role pg_monitor; \
            create user app password 'secret'; create user filed password 'secret'; create user clear password 'secret'";
        server.run(&format!("psql -h 127.0.0.1 -U postgres -c {users:?}")).await;
        fs::write(server.folder().join("zklb.password"), "check\n").unwrap();
        let _sidecars = follow(&Guide::open("docs/guides/postgres.md"), server, client).await;

        let psql = |target: &str| format!("PGPASSWORD=secret psql -XAt postgresql://{target}/postgres");
        for port in [6432, 6433] {
            assert_eq!(client.run(&format!("{} -c 'select 1'", psql(&format!("app@127.0.0.1:{port}")))).await, "1\n");
        }
        let refusal = client.try_run(&psql("clear@127.0.0.1:6432")).await.unwrap_err();
        assert!(refusal.contains("in the clear"), "{refusal}");

        // A client on another host answers the server's own challenge, so only the file can tell its password.
        fs::write(client.folder().join("passfile"), "db:*:*:filed:secret\n").unwrap();
        let flags = "--service db --listen :6434 --protocol postgres --passfile passfile --control control";
        let _shared = listen(client, &format!("client-runner {flags}")).await;
        let wrong = psql("filed:wrong@10.0.0.6:6434");
        assert!(server.try_run(&wrong).await.unwrap_err().contains("authentication failed"));
        let mut sessions = Vec::new();
        for (user, pinned) in [("filed", 0), ("app", 1)] {
            let mut session = server.spawn(&psql(&format!("{user}@10.0.0.6:6434")));
            session.write("select current_user;\n");
            session.prints(user).await;
            sessions.push(session);
            let listed = client.run("zklb connections --control control").await;
            assert_eq!(listed.matches("does not know its password").count(), pinned, "{listed}");
        }
        postgres.signal(zklb_testkit::Signal::QUIT);
        postgres.logs("is shut down").await;
    })
    .await;
}

#[tokio::test]
async fn redis_and_a_failover_to_the_other_host() {
    on_two_hosts(async |_, _, first, second| {
        let guide = Guide::open("docs/guides/redis.md");
        let flags = "--requirepass secret --masterauth secret --repl-diskless-sync-delay 0";
        let _primary = first.redis(6379, flags).await;
        let _replica = second.redis(6379, &format!("{flags} --replicaof 10.0.0.5 6379")).await;
        for host in [first, second] {
            fs::write(host.folder().join("redis.password"), "secret\n").unwrap();
        }
        let _observer = register(second, &guide.command("work-server")).await;
        let _sidecars = follow(&guide, first, second).await;
        let run = async |command: &str| {
            second.run(&format!("export REDISCLI_AUTH=secret; {command}")).await
        };
        assert_eq!(run("redis-cli -p 7000 incr count").await, "1\n");
        eventually("a replica", async || run("redis-cli -p 7001 role").await.contains("connected"))
            .await;
        eventually("its first acknowledgement", async || {
            run("redis-cli -p 7000 info").await.contains("state=online")
        })
        .await;

        assert!(
            run(&guide.command("$ZKLB_HOST\" failover"))
                .await
                .contains("10.0.0.6:6379 as the primary")
        );
        assert_eq!(run("redis-cli -p 7000 incr count").await, "2\n");
    })
    .await;
}
