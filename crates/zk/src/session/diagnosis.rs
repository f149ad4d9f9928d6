//! Finding out why no session can be opened. A failed attempt says only that no node gave one, so each node is probed
//! step by step: its name, its port, and then TLS.

use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::time::timeout;
use zklb_net::tls::{ClientTls, is_tls_fault};
use zklb_net::{Address, connect, is_local_fault, resolve};

use crate::client::credentials::{Credentials, Scheme};
use crate::client::error::Error;
use crate::config::Config;

const STEP_TIMEOUT: Duration = Duration::from_secs(1);

/// A cause of failure. The variants are ordered from the least to the most informative, and the greatest is reported.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub(crate) enum Diagnosis {
    #[error(r#"no node answers; check the address, or start one with "zklb zookeeper""#)]
    Silent,
    #[error("this machine cannot dial {0}: {1}")]
    CannotDial(Address, String),
    #[error(
        "a node accepts, but gives no session; it has no quorum, has its maxClientCnxns (60 by default) from \
         this address already, or takes {0}"
    )]
    NoSession(&'static str),
    #[error("{0}")]
    Unresolved(String),
    /// The credentials or certificates are refused, so waiting will not help.
    #[error("{0}")]
    Rejected(String),
}

pub(crate) async fn diagnose(error: &Error, config: &Config) -> Diagnosis {
    match (error, &config.credentials) {
        (Error::Unreachable, _) => {}
        (Error::AuthFailed, Some(Credentials { scheme: Scheme::Sasl, user, .. })) => {
            return Diagnosis::Rejected(format!(
                "the password of {user:?} is wrong, or there is no such user"
            ));
        }
        (Error::AuthFailed, Some(_)) => {
            return Diagnosis::Rejected("it takes no digest password; try SASL".into());
        }
        (Error::AuthFailed, None) => {
            return Diagnosis::Rejected("it requires a user and a password".into());
        }
        _ => return Diagnosis::Rejected(error.to_string()),
    }
    let mut worst = Diagnosis::Silent;
    for node in config.ensemble.nodes() {
        worst = worst.max(examine(node, config.tls.as_ref()).await);
    }
    worst
}

async fn examine(node: &Address, tls: Option<&ClientTls>) -> Diagnosis {
    match timeout(STEP_TIMEOUT, resolve(node)).await {
        Ok(Ok(_)) => {}
        Ok(Err(error)) => return Diagnosis::Unresolved(error.to_string()),
        Err(_) => {
            return Diagnosis::Unresolved(format!("no name server answers for {}", node.host()));
        }
    }
    let socket = match timeout(STEP_TIMEOUT, connect(node)).await {
        Ok(Ok(socket)) => socket,
        Ok(Err(error)) if is_local_fault(&error) => {
            return Diagnosis::CannotDial(node.clone(), error.to_string());
        }
        _ => return Diagnosis::Silent,
    };
    let Some(tls) = tls else { return Diagnosis::NoSession("only TLS") };
    let rejected = |cause: &dyn std::fmt::Display| {
        Diagnosis::Rejected(format!("TLS with {node} fails: {cause}"))
    };
    let mut stream = match timeout(
        STEP_TIMEOUT,
        zklb_net::tls::connect(tls, node.host().as_str(), socket),
    )
    .await
    {
        Ok(Ok(stream)) => stream,
        Ok(Err(error)) if is_tls_fault(&error) => return rejected(&error),
        _ => return Diagnosis::NoSession("no TLS on this port"),
    };
    match timeout(STEP_TIMEOUT, stream.read_u8()).await {
        Ok(Err(error)) if is_tls_fault(&error) => rejected(&error),
        _ => Diagnosis::NoSession("only other client certificates"),
    }
}
