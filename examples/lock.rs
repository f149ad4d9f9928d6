//! Increments a number in a file, which is safe however many copies run at once.
//!
//! ```text
//! cargo run --bin lock -- FILE
//! ```

use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, ensure};
use zklb_lock::Locks;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let file = env::args().nth(1).context("usage: lock FILE")?;
    let locks = Locks::new(&env::var("ZKLB_ZK").unwrap_or("127.0.0.1:2181".into()))?;
    let mutex = locks.mutex("/examples/counter")?;
    let guard = mutex.lock_timeout(Duration::from_secs(30)).await?.context("the lock is busy")?;

    let count: u64 = match fs::read_to_string(&file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => 0,
        text => text?.trim().parse()?,
    };
    // A file cannot check the token, so asking just before the write is the best that we can do.
    ensure!(guard.is_held(), "the lock was lost");
    fs::write(&file, format!("{}\n", count + 1))?;
    println!("wrote {} with token {}", count + 1, guard.token());

    guard.release().await?;
    locks.close().await;
    Ok(())
}
