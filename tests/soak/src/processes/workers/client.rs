//! A process that runs the workload's client.

use zklb_client::{Address, Client, ClientTls};

use super::{Spec, end_of_input};
use crate::history::Recorder;
use crate::members::HEARTBEAT;
use crate::workload;

pub(super) async fn run(spec: &Spec, history: &Recorder) -> anyhow::Result<()> {
    let tls = spec.pki.as_ref().map(|pki| {
        let tls = ClientTls::builder(pki.join("ca.crt"));
        tls.identity(pki.join("client.crt"), pki.join("client.key")).load()
    });
    let client = Client::builder(spec.service()?)
        .heartbeat(HEARTBEAT)
        .cache_file(spec.folder.join(format!("{}.cache", spec.member)))
        .tls(tls.transpose()?)
        .build();
    let server_at = |address: &Address| {
        spec.addresses.iter().find(|it| it.advertised == address.port()).map(|it| it.server)
    };
    workload::hold_sessions(client, spec.member.0.sessions(), &server_at, history, end_of_input())
        .await
}
