//! The processes between the plain client and the programs, with the default checks.

use std::net::Ipv4Addr;

use zklb_client::{Address, Client};
use zklb_server::{Builder, Server};
use zklb_sidecar::{Forwarder, Listener, Observer};

use super::{Spec, end_of_input};
use crate::members::{Member, Role};

pub(super) async fn observe(spec: &Spec) -> anyhow::Result<()> {
    let (program, _) = program_of(spec)?;
    Observer::new(program, settings(spec)?).await?.serve(end_of_input()).await;
    Ok(())
}

pub(super) async fn forward(spec: &Spec) -> anyhow::Result<()> {
    let (program, port) = program_of(spec)?;
    let settings = settings(spec)?.ip(Ipv4Addr::LOCALHOST.into());
    Forwarder::builder(program).bind(settings, port).await?.serve(end_of_input()).await;
    Ok(())
}

pub(super) async fn listen(spec: &Spec) -> anyhow::Result<()> {
    let client = Client::builder(spec.service()?);
    let address = (Ipv4Addr::LOCALHOST, spec.listener);
    Listener::builder().bind(client, address.into()).await?.serve(end_of_input()).await;
    Ok(())
}

/// The address of this sidecar's program, and the port that the sidecar advertises.
fn program_of(spec: &Spec) -> anyhow::Result<(Address, u16)> {
    let program = spec.address_of(Member(Role::Program, spec.member.1))?;
    Ok((format!("127.0.0.1:{}", program.port).parse()?, program.advertised))
}

fn settings(spec: &Spec) -> anyhow::Result<Builder> {
    let settings = Server::builder().register(spec.service()?);
    Ok(settings.advertise("127.0.0.1".parse()?, None))
}
