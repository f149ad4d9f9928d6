//! A server that echoes, and records each request that it runs.

use std::time::Duration;

use anyhow::Context;
use tokio::time::sleep;
use zklb_server::{Request, Server, ServerTls, Session, stop_signal};

use super::{Part, curtain};
use crate::cast::Role;
use crate::history::{Event, Recorder};

/// Long enough for faults and moves to find requests under way.
const WORK: Duration = Duration::from_millis(25);

pub(super) async fn run(part: &Part, history: &Recorder) -> anyhow::Result<()> {
    let terminated = stop_signal()?;
    let own = part.addresses.iter().find(|it| it.server == part.member).context("no address")?;
    let tls = part.pki.as_ref().map(|pki| {
        let tls = ServerTls::builder(pki.join("server.crt"), pki.join("server.key"));
        tls.client_ca(pki.join("ca.crt")).load()
    });
    let server = Server::builder()
        .register(part.service()?)
        .ha(part.member.0 == Role::HaServer)
        .tls(tls.transpose()?)
        .advertise("127.0.0.1".parse()?, Some(own.advertised))
        .bind(own.port)
        .await?;

    let history = history.clone();
    let new_handler = move |session: Session| {
        let (history, term) = (history.clone(), session.term());
        move |request: Request| {
            let (history, payload) = (history.clone(), request.into_payload());
            async move {
                history.record(Event::Ran { request: serde_json::from_slice(&payload)?, term })?;
                sleep(WORK).await;
                Ok(payload)
            }
        }
    };
    let stop = async {
        tokio::select! {
            () = terminated => {}
            () = curtain() => {}
        }
    };
    server.serve(new_handler, stop).await;
    Ok(())
}
