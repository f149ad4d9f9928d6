//! A process that runs the workload's server.

use zklb_server::{Concurrent, Server, ServerTls, Session, stop_signal};

use super::{Spec, end_of_input};
use crate::history::Recorder;
use crate::members::Role;
use crate::workload;

pub(super) async fn run(spec: &Spec, history: &Recorder) -> anyhow::Result<()> {
    let terminated = stop_signal()?;
    let own = spec.address_of(spec.member)?;
    let tls = spec.pki.as_ref().map(|pki| {
        let tls = ServerTls::builder(pki.join("server.crt"), pki.join("server.key"));
        tls.client_ca(pki.join("ca.crt")).load()
    });
    let server = Server::builder()
        .register(spec.service()?)
        .stateless(true)
        .ha(spec.member.0 == Role::HaServer)
        .tls(tls.transpose()?)
        .advertise("127.0.0.1".parse()?, Some(own.advertised))
        .bind(own.port)
        .await?;

    let member = spec.member;
    let history = history.clone();
    let new_handler =
        move |session: Session| workload::echo(member, history.clone(), session.term());
    let stop = async {
        tokio::select! {
            () = terminated => {}
            () = end_of_input() => {}
        }
    };
    if member.is_concurrent() {
        server
            .serve(
                move |session| Concurrent::new(new_handler(session), workload::CONCURRENCY),
                stop,
            )
            .await;
    } else {
        server.serve(new_handler, stop).await;
    }
    Ok(())
}
