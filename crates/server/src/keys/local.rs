//! Keys that live in one process, for an application's tests.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::Mutex;
use zklb_registry::KeyName;
use zklb_wire::Follower;

use super::Open;
use super::key::KeyLost;
use super::tenure::Tenure;
use crate::builder::Builder;
use crate::session::Session;
use crate::session::failure::Failure;

pub(crate) struct LocalKeys {
    open: Open,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    owned: BTreeMap<KeyName, Arc<Tenure>>,
    last_token: u64,
}

/// How a test ends a key's tenure.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    Move,
    Release,
    Crash,
}

impl LocalKeys {
    pub(crate) fn new(open: Open) -> Arc<Self> {
        Arc::new(Self { open, table: Mutex::default() })
    }

    pub(super) async fn join(
        &self,
        name: &KeyName,
        session: &Session,
    ) -> Result<Arc<Tenure>, Failure> {
        let mut table = self.table.lock().await;
        let tenure = match table.owned.get(name).filter(|tenure| tenure.is_held()) {
            Some(tenure) => tenure.clone(),
            None => self.open(&mut table, name, Vec::new(), None).await?,
        };
        tenure.admit(session)?;
        // No connection takes the order to catch up, before which the key's pushes would be skipped.
        session.outbox().forget_gap();
        Ok(tenure)
    }

    pub(crate) async fn end(&self, name: &str, ending: Ending) -> Result<(), Failure> {
        let mut table = self.table.lock().await;
        let owned = table.owned.remove_entry(&name.parse()?);
        let (name, tenure) =
            owned.ok_or_else(|| format!("no session has joined the key {name:?}"))?;
        let mut value = tenure.value.lock().await.take().ok_or(KeyLost)?;
        tenure.end();
        let followers = tenure.members.lock().followers(0);
        match ending {
            Ending::Move => {
                let state = value.save_boxed().await?;
                self.open(&mut table, &name, followers, Some(state)).await?;
            }
            Ending::Release => value.release_boxed().await,
            Ending::Crash => {}
        }
        Ok(())
    }

    async fn open(
        &self,
        table: &mut Table,
        name: &KeyName,
        followers: Vec<Follower>,
        state: Option<Bytes>,
    ) -> Result<Arc<Tenure>, Failure> {
        table.last_token += 1;
        let tenure = Tenure::new(name.clone(), table.last_token, Builder::new().max_frame, None);
        tenure.members.lock().expect(followers, || None);
        let mut value = tenure.value.lock().await;
        *value = Some((self.open)(tenure.clone(), state).await?);
        table.owned.insert(name.clone(), tenure.clone());
        Ok(tenure.clone())
    }
}
