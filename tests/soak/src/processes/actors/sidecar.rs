//! The processes between the plain client and the programs, with the default checks.

use std::net::Ipv4Addr;

use zklb_client::{Address, Client};
use zklb_server::{Builder, Server};
use zklb_sidecar::{Forwarder, Listener, Observer};

use super::{Part, curtain};
use crate::cast::{Member, Role};

pub(super) async fn observe(part: &Part) -> anyhow::Result<()> {
    let (program, _) = program_of(part)?;
    Observer::new(program, settings(part)?).await?.serve(curtain()).await;
    Ok(())
}

pub(super) async fn forward(part: &Part) -> anyhow::Result<()> {
    let (program, port) = program_of(part)?;
    let settings = settings(part)?.ip(Ipv4Addr::LOCALHOST.into());
    Forwarder::builder(program).bind(settings, port).await?.serve(curtain()).await;
    Ok(())
}

pub(super) async fn listen(part: &Part) -> anyhow::Result<()> {
    let client = Client::builder(part.service()?);
    let address = (Ipv4Addr::LOCALHOST, part.listener);
    Listener::builder().bind(client, address.into()).await?.serve(curtain()).await;
    Ok(())
}

/// The address of this sidecar's program, and the port that the sidecar advertises.
fn program_of(part: &Part) -> anyhow::Result<(Address, u16)> {
    let program = part.address_of(Member(Role::Program, part.member.1))?;
    Ok((format!("127.0.0.1:{}", program.port).parse()?, program.advertised))
}

fn settings(part: &Part) -> anyhow::Result<Builder> {
    let settings = Server::builder().register(part.service()?);
    Ok(settings.advertise("127.0.0.1".parse()?, None))
}
