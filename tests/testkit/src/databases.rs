//! Real PostgreSQL and Redis servers with their replicas, stock clients for them, and clients that show every reply.

mod patroni;
mod postgres;
mod postgres_client;
mod redis;
mod redis_client;

use std::process::Command;

use serde_json::Value;

pub use self::patroni::Patroni;
pub use self::postgres::Postgres;
pub use self::postgres_client::{PostgresClient, message};
pub use self::redis::Redis;
pub use self::redis_client::RedisClient;
use crate::stock::current_python;
use crate::system::process::Process;
use crate::tools::java::jdbc;
use crate::tools::program::postgres_folder;

/// A command for one of PostgreSQL's own clients, as the user `postgres` on `port` of loopback.
pub fn postgres_tool(name: &str, port: u16) -> Command {
    let mut command = Command::new(postgres_folder().join(name));
    command.env("PGHOST", "127.0.0.1").env("PGPORT", port.to_string()).env("PGUSER", "postgres");
    command
}

/// Stock clients that never reconnect. They work until they are stopped, and check every answer.
pub struct Load(Process);

impl Load {
    /// Starts `connections` of one `library` of `tests/databases`, and waits until each has had an answer.
    pub async fn start(library: &str, port: u16, connections: u32) -> Self {
        let mut command =
            if library == "jdbc" { jdbc() } else { current_python("databases/clients.py") };
        let process =
            Process::spawn(command.args([library, &port.to_string(), &connections.to_string()]));
        process.prints("connected").await;
        Self(process)
    }

    /// Stops them, and returns how many of their requests have succeeded and the errors of the others.
    pub async fn finish(mut self) -> (u64, Vec<String>) {
        assert!(self.0.exit().await.success());
        let summary: Value = self.0.stdout().lines().last().unwrap().parse().unwrap();
        let errors = summary["errors"].as_array().unwrap().iter().map(Value::to_string);
        (summary["done"].as_u64().unwrap(), errors.collect())
    }

    /// Stops them, requires that none has had an error, and returns how many requests they have made.
    pub async fn finish_unharmed(self) -> u64 {
        let (done, errors) = self.finish().await;
        assert!(
            done > 0 && errors.is_empty(),
            "{done} requests have succeeded, and not {errors:?}"
        );
        done
    }
}
