//! A payment that is applied exactly once, even if its server dies between applying it and replying.
//!
//! ```text
//! cargo run --bin payment -- serve ledger.txt slowly    # kill -9 it when it says "applied"
//! cargo run --bin payment -- pay 25
//! cargo run --bin payment -- serve ledger.txt           # gets the retry, and finds it in the ledger
//! ```
//!
//! A request keeps its session's id and its own on every retry. The ledger records the two in the same
//! write as the payment, and that makes the request idempotent. In a database they would be a unique
//! key, inserted in the payment's transaction.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use zklb_client::{Client, Service};
use zklb_server::{Bytes, Failure, Handler, Rejection, Request, Server, SessionId, stop_signal};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let zk = env::var("ZKLB_ZK").unwrap_or("127.0.0.1:2181".into());
    let service = Service::new(&zk, "payment")?;
    let words = Vec::from_iter(env::args().skip(1));
    match Vec::from_iter(words.iter().map(String::as_str))[..] {
        ["serve", ledger] => serve(service, ledger.into(), Duration::ZERO).await,
        ["serve", ledger, "slowly"] => serve(service, ledger.into(), Duration::from_secs(60)).await,
        ["pay", amount] => pay(service, amount.into()).await,
        _ => anyhow::bail!("usage: payment serve LEDGER [slowly] | payment pay AMOUNT"),
    }
}

struct Payments {
    session: SessionId,
    ledger: PathBuf,
    delay: Duration,
}

impl Handler for Payments {
    async fn handle(&mut self, request: Request) -> Result<Bytes, Failure> {
        let amount = String::from_utf8_lossy(request.payload()).parse();
        let amount: u32 = amount.map_err(Rejection::bad_request)?;
        let ledger = self.ledger.clone();
        let id = format!("{}/{}", self.session, request.id());
        let receipt = tokio::task::spawn_blocking(move || apply(ledger, &id, amount)).await??;
        tokio::time::sleep(self.delay).await;
        Ok(format!("paid {amount}, receipt {receipt}").into())
    }
}

/// Returns the number of the payment's line, whether it is new or not.
fn apply(path: PathBuf, id: &str, amount: u32) -> io::Result<usize> {
    let mut ledger = File::options().create(true).append(true).open(&path)?;
    ledger.lock()?;
    let payments = fs::read_to_string(path)?;
    let line = format!("{id} {amount}");
    if let Some(index) = payments.lines().position(|payment| payment == line) {
        println!("{id} is a duplicate");
        return Ok(index + 1);
    }
    ledger.write_all(format!("{line}\n").as_bytes())?;
    ledger.sync_data()?;
    println!("applied {id}");
    Ok(payments.lines().count() + 1)
}

async fn serve(service: Service, ledger: PathBuf, delay: Duration) -> anyhow::Result<()> {
    let server = Server::builder().register(service).stateless(true).bind(0).await?;
    let new_handler = move |session: zklb_server::Session| Payments {
        session: session.id(),
        ledger: ledger.clone(),
        delay,
    };
    server.serve(new_handler, stop_signal()?).await;
    Ok(())
}

async fn pay(service: Service, amount: String) -> anyhow::Result<()> {
    let client = Client::builder(service).connect_timeout(Duration::from_secs(60)).build();
    let receipt = client.connect().await?.call(zklb_client::Request::idempotent(amount)).await?;
    println!("{}", String::from_utf8_lossy(&receipt));
    Ok(())
}
