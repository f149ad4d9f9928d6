//! `recording-server FILE --port PORT`: a server that appends each request's session and payload to a file
//! that its peers share, pushes the payload, and then echoes it.

use std::fs::OpenOptions;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;
use std::{env, io};

use anyhow::bail;
use zklb_server::{Request, Server, Service, Session, stop_signal};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let [file, _, port] = &env::args().skip(1).collect::<Vec<_>>()[..] else {
        bail!("usage: recording-server FILE --port PORT");
    };
    tracing_subscriber::fmt().with_writer(io::stderr).init();
    let journal = Arc::new(OpenOptions::new().create(true).append(true).open(file)?);
    let service = Service::new(&env::var("ZKLB_ZK")?, &env::var("ZKLB_SERVICE")?)?;
    let stop = stop_signal()?;
    let server = Server::builder().register(service).stateless(true).bind(port.parse()?).await?;
    let handler = move |session: Session| {
        let journal = journal.clone();
        move |request: Request| {
            let journal = journal.clone();
            let session = session.clone();
            let payload = request.into_payload();
            async move {
                (&*journal).write_all(
                    format!("{} {}\n", session.id(), str::from_utf8(&payload)?).as_bytes(),
                )?;
                session.push(payload.clone()).await?;
                // Long enough for requests to be outstanding whenever a session moves.
                tokio::time::sleep(Duration::from_millis(10)).await;
                Ok(payload)
            }
        }
    };
    server.serve(handler, stop).await;
    Ok(())
}
