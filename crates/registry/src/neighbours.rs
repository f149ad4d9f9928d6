//! Warnings about the other services under the registry path.
//!
//! One shows that a service's name may be misspelt. The other shows that Spring Cloud applications share the path,
//! which is known by the class name in their records' payload. They watch every record, so each count that we write
//! wakes them.

use std::sync::atomic::Ordering;

use zklb_log::warn;
use zklb_zk::{Client, Error, children};

use crate::error::Error as RegistryError;
use crate::records::record::SPRING;
use crate::registry::Registry;
use crate::text::excerpt;

/// The most services that are named, or looked into.
const MAX_SERVICES: usize = 32;

impl Registry {
    /// Warns if there are services but ours is not among them, as after a typing mistake, and lists the closest names
    /// first.
    pub(crate) async fn warn_if_unknown(&self, client: &Client) -> Result<(), Error> {
        if let Some(others) = self.names_if_unknown(client).await?.filter(|it| !it.is_empty()) {
            warn!(
                "no server of {:?} has registered under {} yet; the services there are {others}",
                self.service().name(),
                self.root()
            );
        }
        Ok(())
    }

    /// If no server has ever registered under this service, returns the names of the other services as a list in words,
    /// the closest first.
    pub async fn others_if_unknown(&self) -> Result<Option<String>, RegistryError> {
        self.ask(&self.root(), async |client| self.names_if_unknown(&client).await).await
    }

    async fn names_if_unknown(&self, client: &Client) -> Result<Option<String>, Error> {
        let mut names = children(client, &self.root()).await?;
        let ours = self.service().name();
        if names.iter().any(|name| name == ours) {
            return Ok(None);
        }
        names.sort_by_cached_key(|name| {
            (strsim::damerau_levenshtein(ours, &excerpt(name)), name.clone())
        });
        let shown = names.iter().take(MAX_SERVICES).map(|name| format!("{:?}", excerpt(name)));
        let more = if names.len() > MAX_SERVICES { ", and more" } else { "" };
        Ok(Some(Vec::from_iter(shown).join(", ") + more))
    }

    /// Looks for Spring Cloud's records, by reading one record from each of a random choice of services.
    pub(crate) async fn look_for_spring(&self, client: &Client) -> Result<(), Error> {
        let mut names = children(client, &self.root()).await?;
        fastrand::shuffle(&mut names);
        for name in names.iter().take(MAX_SERVICES) {
            let folder = format!("{}/{name}", self.root().as_str().trim_end_matches('/'));
            if let Some(id) = client.list_children(&folder).await.ok().and_then(fastrand::choice)
                && let Ok((data, _)) = client.get_data(&format!("{folder}/{id}")).await
            {
                self.warn_if_spring_record(&data);
            }
        }
        Ok(())
    }

    /// Warns once if `record` is Spring Cloud's.
    pub(crate) fn warn_if_spring_record(&self, record: &[u8]) {
        if str::from_utf8(record).is_ok_and(|text| text.contains(SPRING))
            && !self.has_seen_spring.swap(true, Ordering::Relaxed)
        {
            warn!(
                "Spring Cloud applications share {}: each of them wakes at every count that zklb's servers write \
                 there, and ignores their drains; give those servers another --registry-path",
                self.root()
            );
        }
    }
}
