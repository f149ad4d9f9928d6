//! The settings of a service as they are stored: one JSON object. No I/O.

use std::collections::BTreeMap;

use serde_json::{Map, Value};
use zklb_net::Address;

use crate::settings::error::SettingsError;
use crate::settings::{Key, Scope, Settings};
use crate::text::{excerpt, trim_saved};

pub(crate) const MAX_BYTES: usize = 256 * 1024;
/// The object that holds each server's own settings, by address.
const SERVERS: &str = "servers";

type Object = Map<String, Value>;

/// Settings as they are written, valid or not. An edit leaves all else as it is, so the keys of a
/// later release survive.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Draft {
    service: Object,
    servers: BTreeMap<Address, Object>,
}

impl Draft {
    pub(crate) fn decode(data: &[u8]) -> Result<Self, SettingsError> {
        let malformed = |what: String| SettingsError::Malformed(what);
        if data.len() > MAX_BYTES {
            return Err(malformed(format!("the document is over {MAX_BYTES} bytes")));
        }
        let object = |value, what: &str| match value {
            Value::Object(object) => Ok(object),
            Value::Null => Ok(Object::new()),
            _ => Err(malformed(format!("{what} is not a JSON object"))),
        };
        let json = match trim_saved(data) {
            b"" => Value::Null,
            text => serde_json::from_slice(text)
                .map_err(|cause| malformed(format!("the document is not JSON: {cause}")))?,
        };
        let mut draft = Self { service: object(json, "the document")?, ..Self::default() };
        for (server, own) in
            object(draft.service.remove(SERVERS).unwrap_or_default(), "\"servers\"")?
        {
            let what = format!("the server {:?}", excerpt(&server));
            let address =
                server.parse().map_err(|_| malformed(format!("{what} is not host:port")))?;
            draft.servers.entry(address).or_default().extend(object(own, &what)?);
        }
        Ok(draft)
    }

    /// The document.
    pub fn to_json(&self) -> Value {
        let servers = self.servers.iter().filter(|(_, own)| !own.is_empty());
        let servers =
            Object::from_iter(servers.map(|(at, own)| (at.to_string(), own.clone().into())));
        let servers = (!servers.is_empty()).then(|| (SERVERS.into(), servers.into()));
        Object::from_iter(self.service.clone().into_iter().chain(servers)).into()
    }

    /// Each setting's server, if it is for one, its name and its value.
    pub fn entries(&self) -> impl Iterator<Item = (Option<&Address>, &str, String)> {
        let servers = self.servers.iter().map(|(address, own)| (Some(address), own));
        [(None, &self.service)].into_iter().chain(servers).flat_map(|(server, object)| {
            let set = object.iter().filter(|(_, value)| !value.is_null());
            set.map(move |(name, value)| (server, name.as_str(), as_text(value)))
        })
    }

    /// Sets `key` for `server`, or else for the whole service.
    pub fn set(
        &mut self,
        server: Option<&Address>,
        key: Key,
        text: &str,
    ) -> Result<(), SettingsError> {
        apply(&mut Settings::default(), server, key, text)?;
        self.unset(server, key.name);
        let value = text.trim().parse().unwrap_or_else(|_| text.trim().into());
        self.object(server).insert(key.name.into(), value);
        Ok(())
    }

    /// Removes `name`, known to this release or not. Returns whether it was there.
    pub fn unset(&mut self, server: Option<&Address>, name: &str) -> bool {
        let plain = |name: &str| name.parse().map_or(name.to_owned(), |key: Key| key.name.into());
        let object = self.object(server);
        let name = plain(name);
        let before = object.len();
        object.retain(|other, _| plain(other) != name);
        object.len() < before
    }

    pub(crate) fn drop_servers_but(&mut self, address: &Address) {
        self.servers.retain(|other, _| other == address);
    }

    fn object(&mut self, server: Option<&Address>) -> &mut Object {
        match server {
            Some(address) => self.servers.entry(address.clone()).or_default(),
            None => &mut self.service,
        }
    }
}

fn as_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

pub(crate) fn apply(
    to: &mut Settings,
    server: Option<&Address>,
    key: Key,
    text: &str,
) -> Result<(), SettingsError> {
    if let (Scope::OneServer, None) | (Scope::Clients, Some(_)) = (key.scope, server) {
        return Err(SettingsError::Misplaced { key: key.name, for_one_server: server.is_none() });
    }
    (key.read)(to, text).map_err(|cause| SettingsError::Value {
        key: key.name,
        value: excerpt(text),
        cause,
    })
}
