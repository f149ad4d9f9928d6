//! Removing the znodes of keys whose owners have died, and that no session has wanted since.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;
use zklb_zk::{Client, Error as ZkError, Operation, children, watch_children};

use super::Keys;
use crate::logged_backoff::LoggedBackoff;

/// A sweep begins between one and two of these after the owners have changed. Keys in use have been taken over by then,
/// and the first server to sweep leaves nothing for the others.
const DELAY: Duration = Duration::from_secs(15);
/// How many keys are removed at once.
const BATCH: usize = 100;

impl Keys {
    pub(super) async fn keep_sweeping(&self) -> Infallible {
        let mut backoff = LoggedBackoff::new(&self.registry, format!("clean up {}", self.claims));
        loop {
            let follow = async |client: Client| loop {
                sleep(DELAY.mul_f64(1.0 + fastrand::f64())).await;
                // The claims are listed first, so that an owner which has just come cannot pass for a dead one.
                let mut dead = children(&client, &self.claims).await?;
                let (alive, change) = watch_children(&client, &self.owners).await?;
                dead.retain(|owner| !alive.contains(owner));
                for owner in dead {
                    self.sweep(&client, &owner).await?;
                }
                change.changed().await;
            };
            backoff.wait_after(self.registry.while_connected(follow).await).await;
        }
    }

    async fn sweep(&self, client: &Client, owner: &str) -> Result<(), ZkError> {
        let folder = &self.claims_path(owner);
        let remove = async |claim: &String| {
            let key = claim.split_once('@').map_or(claim.as_str(), |(key, _)| key);
            let paths = [format!("{folder}/{claim}"), self.key_path(key)];
            let both = paths.each_ref().map(|path| Operation::Delete(path));
            unless_gone(client.multi(&both).await.map_err(ZkError::from))
        };
        for batch in unless_gone(client.list_children(folder).await)?.chunks(BATCH) {
            join_all(batch.iter().map(remove)).await.into_iter().collect::<Result<(), _>>()?;
        }
        unless_gone(client.delete(folder, None).await)
    }
}

/// Another server may be sweeping too, or may have taken a key over.
fn unless_gone<T: Default>(outcome: Result<T, ZkError>) -> Result<T, ZkError> {
    outcome.or_else(|error| if error == ZkError::NoNode { Ok(T::default()) } else { Err(error) })
}
