//! The settings document in ZooKeeper.

use std::sync::Arc;

use tracing::{info, warn};
use zklb_zk::NodePath;
use zklb_zk::zookeeper_client::{Client, CreateMode, Error as ZkError};

use crate::create::create;
use crate::document::{Document, Draft, SettingsError};
use crate::error::Error;
use crate::live::{Found, Live};
use crate::registry::Registry;
use crate::settings::{Key, excerpt};

/// Reads and writes a service's live settings.
#[derive(Debug)]
pub struct Store {
    registry: Registry,
    path: NodePath,
}

impl Store {
    /// The settings of `registry`'s service.
    pub fn new(registry: &Registry) -> Self {
        Self { registry: registry.clone(), path: registry.own("settings") }
    }

    /// Follows them in the background. A bad document is warned of, and the last good one stays.
    /// Needs a tokio runtime.
    pub fn follow(&self) -> Live<Arc<Document>> {
        let path = self.path.clone();
        Live::follow(&self.registry, self.path.clone(), move |found| {
            let complain =
                |error: &_| warn!("keeping the last good settings, not those in {path}: {error}");
            let document = parse(&found).inspect_err(complain).ok()?;
            if found.is_some() {
                info!("read version {} of the settings", document.version());
            }
            let mut names = document.draft().entries().map(|(_, name, _)| name);
            if let Some(name) = names.find(|name| name.parse::<Key>().is_err()) {
                warn!(
                    "ignoring {:?} in {path}, and any other setting that is unknown",
                    excerpt(name)
                );
            }
            drop(names);
            Some(Arc::new(document))
        })
    }

    /// The settings as they are now.
    pub async fn read(&self) -> Result<Document, Error> {
        let found = self.registry.ask(&self.path, async |client| self.get(&client).await).await?;
        parse(&found).map_err(|cause| self.invalid(cause))
    }

    /// Applies `change` to the latest document, and writes the result if it is valid. If somebody
    /// else has written meanwhile, it starts over from theirs, so neither edit is lost.
    pub async fn edit(
        &self,
        change: impl Fn(&mut Draft) -> Result<(), SettingsError>,
    ) -> Result<Document, Error> {
        let revise = |old: &[u8]| {
            let mut draft = Draft::decode(old)?;
            change(&mut draft).map(|()| draft)
        };
        self.rewrite(revise).await.map(|(document, _)| document)
    }

    /// Unsets everything, even in a document that cannot be read. Returns what was there.
    pub async fn reset(&self) -> Result<Vec<u8>, Error> {
        self.rewrite(|_| Ok(Draft::default())).await.map(|(_, old)| old)
    }

    async fn rewrite(
        &self,
        revise: impl Fn(&[u8]) -> Result<Draft, SettingsError>,
    ) -> Result<(Document, Vec<u8>), Error> {
        let revise = &revise;
        let attempt = |client: Client| async move {
            loop {
                let found = self.get(&client).await?;
                let (version, (old, stat)) = (version(&found), found.unzip());
                let old = old.unwrap_or_default();
                let json = revise(&old).map(|draft| draft.to_json());
                let is_same = json.as_ref().ok()
                    == Draft::decode(&old).ok().map(|old| old.to_json()).as_ref();
                // What is checked is the very bytes that readers will get.
                let checked = json.map(|json| json.to_string().into_bytes()).and_then(|data| {
                    Ok((Document::new(Draft::decode(&data)?, version + u32::from(!is_same))?, data))
                });
                let (document, data) = match checked {
                    Ok((document, data)) if !is_same => (document, data),
                    unwritten => return Ok(unwritten.map(|(document, _)| (document, old))),
                };
                let written = match stat {
                    Some(stat) => {
                        client.set_data(self.path.as_str(), &data, Some(stat.version)).await
                    }
                    None => create(&client, &self.path, &data, CreateMode::Persistent).await,
                };
                match written {
                    Err(ZkError::BadVersion | ZkError::NodeExists | ZkError::NoNode) => {}
                    written => return written.map(|_| Ok((document, old))),
                }
            }
        };
        self.registry.ask(&self.path, attempt).await?.map_err(|cause| self.invalid(cause))
    }

    async fn get(&self, client: &Client) -> Result<Found, ZkError> {
        match client.get_data(self.path.as_str()).await {
            Err(ZkError::NoNode) => Ok(None),
            found => found.map(Some),
        }
    }

    fn invalid(&self, cause: SettingsError) -> Error {
        Error::Settings { path: self.path.to_string(), cause }
    }
}

fn parse(found: &Found) -> Result<Document, SettingsError> {
    Document::new(Draft::decode(found.as_ref().map_or(&[], |(data, _)| data))?, version(found))
}

/// ZooKeeper does not count the write that creates a znode.
fn version(found: &Found) -> u32 {
    found.as_ref().map_or(0, |(_, stat)| stat.version.unsigned_abs() + 1)
}
