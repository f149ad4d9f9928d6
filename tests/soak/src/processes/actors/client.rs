//! A process that runs the workload's client.

use zklb_client::{Address, Client, ClientTls};

use super::{Part, curtain};
use crate::cast::HEARTBEAT;
use crate::history::Recorder;
use crate::workload;

pub(super) async fn run(part: &Part, history: &Recorder) -> anyhow::Result<()> {
    let tls = part.pki.as_ref().map(|pki| {
        let tls = ClientTls::builder(pki.join("ca.crt"));
        tls.identity(pki.join("client.crt"), pki.join("client.key")).load()
    });
    let client = Client::builder(part.service()?)
        .heartbeat(HEARTBEAT)
        .cache_file(part.folder.join(format!("{}.cache", part.member)))
        .tls(tls.transpose()?)
        .build();
    let server_at = |address: &Address| {
        part.addresses.iter().find(|it| it.advertised == address.port()).map(|it| it.server)
    };
    workload::hold_sessions(client, part.member.0.sessions(), &server_at, history, curtain()).await
}
