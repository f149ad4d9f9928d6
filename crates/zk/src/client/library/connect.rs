//! Opening a client of the library that serves one connection and never makes another.
//!
//! Left to itself, the library reconnects silently. The next node may grant another session timeout, or hold older
//! data than the watches were set on, and the library reports neither. It also backs off without a limit, and cannot
//! be stopped. So we take over the task that it spawns, and run that only until its connection breaks.

use std::future::poll_fn;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use spawns_core::{Spawn, Task};
use tokio_util::sync::{CancellationToken, DropGuard};
use zklb_net::tls::ClientTls;
use zklb_net::{Address, sys};
use zookeeper_client::{
    Client, Connector, Error, SaslOptions, SessionInfo, SessionState, StateWatcher,
};

use crate::client::ConnectOptions;
use crate::client::credentials::{Credentials, Scheme};

/// Holds the library's task, which the library hands to it in place of a runtime.
#[derive(Default)]
pub(super) struct TaskSlot(Mutex<Option<BoxFuture<'static, ()>>>);

impl Spawn for TaskSlot {
    fn spawn(&self, task: Task) {
        *self.0.lock() = Some(task.future.into());
    }
}

/// Returns the client, its task, and a token that is cancelled when that task is no longer run.
pub(super) async fn open(
    options: &ConnectOptions,
) -> Result<(Client, Arc<TaskSlot>, CancellationToken), Error> {
    let mut connect = pin!(async {
        match &options.tls {
            Some(tls) => connect_with_tls(connector(options), &options.node, tls).await,
            None => connector(options).connect(&spell_for_resolver(&options.node)).await,
        }
    });
    let task = Arc::<TaskSlot>::default();
    let client = poll_fn(|cx| {
        let _scope = spawns_core::enter(&*task);
        connect.as_mut().poll(cx)
    })
    .await?;
    let lost = CancellationToken::new();
    sys::spawn(run_until_disconnected(
        task.clone(),
        client.state_watcher(),
        lost.clone().drop_guard(),
    ));
    Ok((client, task, lost))
}

async fn run_until_disconnected(slot: Arc<TaskSlot>, states: StateWatcher, _lost: DropGuard) {
    poll_fn(|cx| match slot.0.lock().as_mut().map(|task| task.poll_unpin(cx)) {
        Some(Poll::Pending) if states.peek_state() != SessionState::Disconnected => Poll::Pending,
        _ => Poll::Ready(()),
    })
    .await;
}

fn connector(options: &ConnectOptions) -> Connector {
    let mut connector =
        Client::connector().with_session_timeout(options.session_timeout).with_fail_eagerly();
    if let Some(limit) = options.silence_limit {
        connector = connector.with_connection_timeout(limit);
    }
    if let Some(session) =
        options.resume.as_ref().and_then(|it| it.password.downcast_ref::<SessionInfo>())
    {
        connector = connector.with_session(session.clone());
    }
    match &options.credentials {
        None => connector,
        Some(Credentials { scheme: Scheme::Sasl, user, password }) => {
            connector.with_sasl(SaslOptions::digest_md5(user.clone(), password.clone()))
        }
        Some(digest) => (digest.digest_logins().iter())
            .fold(connector, |connector, login| connector.with_auth("digest", login.as_bytes())),
    }
}

/// Writes an IP address in a form that only the system's resolver reads.
///
/// When a dial fails at once, as it does with no route or no descriptors, the library's loop never checks its
/// deadline, and ends up spinning without yielding. A lookup in the resolver always yields.
fn spell_for_resolver(node: &Address) -> String {
    match node.host().ip() {
        Some(IpAddr::V4(ip)) => format!("{}:{}", ip.to_bits(), node.port()),
        Some(IpAddr::V6(ip)) => format!("[{ip}%0]:{}", node.port()),
        None => node.to_string(),
    }
}

#[cfg(feature = "tls")]
async fn connect_with_tls(
    connector: Connector,
    node: &Address,
    tls: &ClientTls,
) -> Result<Client, Error> {
    use zklb_net::tls::rustls::crypto::aws_lc_rs;
    use zklb_net::tls::rustls::pki_types::ServerName;
    use zookeeper_client::{TlsCa, TlsCerts, TlsIdentity, TlsOptions};

    // The library uses the process's default provider, and panics if there is none and two are built in. One that the
    // application has installed stays.
    let _ = aws_lc_rs::default_provider().install_default();
    // The library would panic on such a name.
    if ServerName::try_from(node.host().as_str()).is_err() {
        return Err(Error::BadArguments(&"a host has a name that no certificate can have"));
    }
    let texts = zklb_net::tls::pem_texts(tls);
    let mut certs = TlsCerts::builder().with_ca(TlsCa::from_pem(&texts.ca)?);
    if let Some((certificate, key)) = &texts.identity {
        certs = certs.with_identity(TlsIdentity::from_pem(certificate, key)?);
    }
    // The host is verified against the certificate, so it must keep its spelling. What makes the library yield (see
    // `spell_for_resolver`) is a second host, which the resolver refuses without asking a name server.
    let hosts = if node.host().ip().is_some() { format!("{node},..:1") } else { node.to_string() };
    connector.with_tls(TlsOptions::new().with_certs(certs.build()?)).secure_connect(&hosts).await
}

#[cfg(not(feature = "tls"))]
async fn connect_with_tls(_: Connector, _: &Address, _: &ClientTls) -> Result<Client, Error> {
    Err(Error::BadArguments(&"zklb-zk was built without its feature \"tls\""))
}

#[cfg(test)]
mod tests {
    use std::net::ToSocketAddrs;

    use super::*;

    #[test]
    fn only_the_resolver_reads_the_spelling_and_it_finds_the_same_address() {
        for typed in ["10.1.2.3:7", "[fd00::5]:7"] {
            let spelled = spell_for_resolver(&typed.parse().unwrap());
            let host = spelled.trim_end_matches(":7").trim_matches(['[', ']']);
            assert!(host.parse::<IpAddr>().is_err());
            assert_eq!((host, 7).to_socket_addrs().unwrap().next(), typed.parse().ok());
        }
    }
}
