//! Stock clients and servers notice nothing of an upgrade.

use std::process::Command;

use zklb_localzk::free_port;
use zklb_testkit::stock::{Clients, StockServer};
use zklb_testkit::{
    Cluster, Process, Program, Signal, Upgradable, eventually_eq, forwarder_table, listener_table,
};

const CHANNELS: u32 = 3;
/// Runs until the table `done` exists.
const LONG_QUERY: &str = "DO $$ BEGIN
    RAISE NOTICE 'running';
    WHILE NOT EXISTS (SELECT FROM pg_tables WHERE tablename = 'done') LOOP
        PERFORM pg_sleep(0.02);
    END LOOP;
END $$";

fn psql(port: u16, query: &str) -> Process {
    let mut psql = Command::new("psql");
    psql.args(["--no-psqlrc", &format!("postgresql://postgres@127.0.0.1:{port}"), "-c", query]);
    Process::spawn(&mut psql)
}

#[tokio::test]
async fn a_redis_subscriber_a_postgresql_query_and_grpc_streams_notice_nothing() {
    let grpcio = async || StockServer::Grpcio.start(free_port().unwrap()).await;
    let (cluster, redis, mut postgres, grpc, spare) =
        tokio::join!(Cluster::shared(), Program::redis(), Program::postgres(), grpcio(), grpcio());
    let [to_redis, to_postgres, to_grpc, grpc_forwarder] = [(); 4].map(|()| free_port().unwrap());
    let mut config = String::from("connect-timeout = \"1m\"\ncheck-timeout = \"1m\"\n");
    for (name, front, program) in [("redis", to_redis, &redis), ("sql", to_postgres, &postgres)] {
        let service = format!("{}-{name}", cluster.name);
        config += &(listener_table(&service, front) + &forwarder_table(&service, 0, program.port));
    }
    config += &listener_table(&cluster.name, to_grpc);
    config += &forwarder_table(&cluster.name, grpc_forwarder, grpc.port);
    config += "protocol = \"grpc\"\nno-rebalance = true\n";
    let mut agent = Upgradable::agent(&cluster, &config).await;

    let mut channels = Clients::grpcio(to_grpc, CHANNELS);
    let mut query = psql(to_postgres, LONG_QUERY);
    let arguments = ["-p", &to_redis.to_string(), "subscribe", "news"];
    let subscriber = Process::spawn(Command::new("redis-cli").args(arguments));
    subscriber.prints("news\n1\n").await;
    query.logs("running").await;
    channels.level(&[grpc.port]).await;

    let mut expected = subscriber.stdout();
    for upgrade in 0..3 {
        assert!(agent.upgrade().await >= 2 * (2 + CHANNELS));
        let publish = format!("redis-cli -p {to_redis} publish news {upgrade}");
        assert_eq!(Process::run(&publish).await, "1\n");
        expected += &format!("message\nnews\n{upgrade}\n");
        eventually_eq("the messages", &*expected, async || subscriber.stdout()).await;
    }
    assert!(query.is_running());
    assert!(psql(to_postgres, "CREATE TABLE done ()").exit().await.success());
    assert!(query.exit().await.success());
    postgres.signal(Signal::QUIT);
    postgres.exit().await;

    // A GOAWAY fits only between frames, so the successor must know where those end.
    assert_eq!(channels.connections(), CHANNELS as usize);
    let _spare = cluster.forward(spare.port, "--protocol grpc").await;
    cluster.zklb(&format!("drain 127.0.0.1:{grpc_forwarder} --wait")).await.unwrap();
    channels.level(&[spare.port]).await;
    channels.finish_unharmed().await;
    assert_eq!(channels.connections(), 2 * CHANNELS as usize);
}
