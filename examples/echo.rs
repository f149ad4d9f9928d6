//! The smallest server and the smallest client.
//!
//! ```text
//! cargo run --bin echo -- serve
//! cargo run --bin echo -- say hello
//! ```

use std::env;

use zklb_client::{Client, Service};
use zklb_server::{Request, Server, stop_signal};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let zk = env::var("ZKLB_ZK").unwrap_or("127.0.0.1:2181".into());
    let service = Service::new(&zk, "echo")?;
    match env::args().skip(1).collect::<Vec<_>>().as_slice() {
        [mode] if mode == "serve" => serve(service).await,
        [mode, words @ ..] if mode == "say" => say(service, words.join(" ")).await,
        _ => anyhow::bail!("usage: echo serve | echo say TEXT"),
    }
}

async fn serve(service: Service) -> anyhow::Result<()> {
    let server = Server::builder().register(service).stateless(true).bind(0).await?;
    println!("serving on {}", server.local_addr());
    let echo = |request: Request| async { Ok(request.into_payload()) };
    server.serve(move |_session| echo, stop_signal()?).await;
    Ok(())
}

async fn say(service: Service, text: String) -> anyhow::Result<()> {
    let session = Client::new(service).connect().await?;
    let reply = session.call(text).await?;
    println!("{}", String::from_utf8_lossy(&reply));
    Ok(())
}
