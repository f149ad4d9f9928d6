//! Usage: `incrementer CONNECT_STRING FILE TOTAL`. Under the lock `/counter`, appends
//! `count token` lines to a shared file until the count reaches the total.
//!
//! The kernel is the witness: a holder also takes flock(2) on the file, and exits with a failure if
//! somebody else has it. A killed holder's flock goes with it.

use std::fs::File;
use std::io::{Read, Write};
use std::time::Duration;

use tokio::time::{sleep, timeout};
use zklb_lock::{Config, Error, Locks};

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let [_, zk, path, total] = &std::env::args().collect::<Vec<_>>()[..] else {
        anyhow::bail!("usage: incrementer CONNECT_STRING FILE TOTAL");
    };
    let locks = Locks::open(Config::new(zk.parse()?).session_timeout(Duration::from_secs(2)));
    let mutex = locks.mutex("/counter")?;
    loop {
        let guard = match mutex.lock().await {
            Err(Error::Unreachable { .. }) => continue,
            guard => guard?,
        };
        let mut file = File::options().read(true).append(true).open(path)?;
        let mut lines = String::new();
        file.try_lock().map_err(|_| anyhow::anyhow!("two holders overlap"))?;
        file.read_to_string(&mut lines)?;
        let count = lines.lines().count() + 1;
        if count > total.parse()? {
            break;
        }
        // At some counts it keeps the lock until it loses it or 4 s pass, so that the test can inject a fault into a
        // holder.
        if count % 200 == 100 {
            writeln!(std::io::stdout(), "holding {count}")?;
            let _ = timeout(Duration::from_secs(4), guard.lost()).await;
        } else {
            sleep(Duration::from_millis(1)).await;
        }
        if guard.is_held() {
            file.write_all(format!("{count} {}\n", guard.token()).as_bytes())?;
        }
    }
    locks.close().await;
    Ok(())
}
