//! The settings document in ZooKeeper.

use std::sync::Arc;

use parking_lot::Mutex;
use zklb_log::{info, warn};
use zklb_zk::{Client, CreateMode, Error as ZkError, NodePath};

use crate::control::live::{Found, Live};
use crate::error::Error;
use crate::registry::Registry;
use crate::settings::Key;
use crate::settings::document::Document;
use crate::settings::draft::Draft;
use crate::settings::error::SettingsError;
use crate::text::excerpt;

/// Reads and writes a service's live settings.
#[derive(Debug)]
pub struct Store {
    registry: Registry,
    path: NodePath,
}

impl Store {
    /// The settings of `registry`'s service.
    pub fn new(registry: &Registry) -> Self {
        Self { registry: registry.clone(), path: registry.control_node("settings") }
    }

    /// Follows the settings in the background. A bad document is logged, and the last good one stays in force. If there
    /// has been no good one, the valid settings in the bad one apply. Needs a tokio runtime.
    pub fn follow(&self) -> Live<Arc<Document>> {
        let path = self.path.clone();
        let mut has_good = false;
        Live::follow(&self.registry, self.path.clone(), move |found| {
            let document = match parse(&found) {
                Ok(document) if !has_good => document,
                parsed => {
                    let kept = if has_good { "the last good settings" } else { "our own settings" };
                    let complain =
                        |error: &_| warn!("keeping {kept}, not those in {path}: {error}");
                    parsed.and_then(Document::require_valid).inspect_err(complain).ok()?
                }
            };
            match document.faults().first() {
                Some(fault) => warn!("taking only the valid settings in {path}: {fault}"),
                None => has_good = true,
            }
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
        parse(&found).and_then(Document::require_valid).map_err(|cause| self.invalid(cause))
    }

    /// Applies `change` to the latest document, and writes the result if it is valid or has fewer
    /// faults. If somebody else has written meanwhile, it starts over from theirs, so neither edit is lost.
    pub async fn edit(
        &self,
        change: impl Fn(&mut Draft) -> Result<(), SettingsError>,
    ) -> Result<Document, Error> {
        let revise = |old: &[u8]| {
            let mut draft = Draft::decode(old)?;
            change(&mut draft).map(|()| draft)
        };
        self.rewrite(revise).await
    }

    /// Unsets everything, even in a document that cannot be read. Returns what was there.
    pub async fn reset(&self) -> Result<Vec<u8>, Error> {
        let was = Mutex::new(Vec::new());
        let clear = |old: &[u8]| {
            // After a lost reply the next attempt reads our own empty document, which must not replace the saved one.
            if old != b"{}" {
                *was.lock() = old.into();
            }
            Ok(Draft::default())
        };
        self.rewrite(clear).await.map(|_| was.into_inner())
    }

    async fn rewrite(
        &self,
        revise: impl Fn(&[u8]) -> Result<Draft, SettingsError>,
    ) -> Result<Document, Error> {
        let revise = &revise;
        let attempt = |client: Client| async move {
            loop {
                let found = self.get(&client).await?;
                let next = revise(data(&found)).and_then(|draft| successor(&found, &draft));
                let Ok((document, Some(data))) = next else {
                    return Ok(next.map(|(document, _)| document));
                };
                let written = match found {
                    Some((_, stat)) => {
                        client.set_data(self.path.as_str(), &data, Some(stat.version)).await
                    }
                    None => {
                        self.registry
                            .create(&client, &self.path, &data, CreateMode::Persistent)
                            .await
                    }
                };
                match written {
                    Err(ZkError::BadVersion | ZkError::NodeExists | ZkError::NoNode) => {}
                    written => return written.map(|_| Ok(document)),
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
    Ok(Document::new(Draft::decode(data(found))?, version(found)))
}

fn data(found: &Found) -> &[u8] {
    found.as_ref().map_or(&[], |(data, _)| data)
}

/// Validates `draft` as the successor of `found`. Returns the new document, and the bytes to write unless nothing has
/// changed.
fn successor(found: &Found, draft: &Draft) -> Result<(Document, Option<Vec<u8>>), SettingsError> {
    let old = parse(found).ok();
    let json = draft.to_json();
    let is_changed = old.as_ref().is_none_or(|old| old.draft().to_json() != json);
    // The check runs on the encoded bytes, because those are what readers will get.
    let data = json.to_string().into_bytes();
    let new = Document::new(Draft::decode(&data)?, version(found) + u32::from(is_changed));
    let mends = old.is_some_and(|old| new.faults().len() < old.faults().len());
    Ok((if mends { new } else { new.require_valid()? }, is_changed.then_some(data)))
}

/// The number of writes so far. That is one more than the znode's version, which does not count its creation.
fn version(found: &Found) -> u32 {
    found.as_ref().map_or(0, |(_, stat)| stat.version.unsigned_abs() + 1)
}
