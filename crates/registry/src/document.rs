//! The settings of a service as they are stored: one JSON object. No I/O.

use std::collections::BTreeMap;

use serde_json::{Map, Value};
use zklb_zk::Address;

use crate::settings::{Key, Scope, Settings};
use crate::text::{excerpt, trim_saved};
use crate::value::BadValue;

const MAX_BYTES: usize = 256 * 1024;
/// The object that holds each server's own settings, by address.
const SERVERS: &str = "servers";

type Object = Map<String, Value>;

/// Why settings are not valid.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SettingsError {
    /// They are not JSON of the right shape and size.
    #[error("{0}")]
    Malformed(String),
    /// No setting has this name.
    #[error("there is no setting {0:?}, only {known}", known = known_keys())]
    UnknownKey(String),
    /// A key that is for one server is set for the service, or the reverse.
    #[error("{key} is set {}", if *.for_one_server { "for one server only" } else { "for the whole service only" })]
    #[non_exhaustive]
    Misplaced {
        /// The key.
        key: &'static str,
        /// Whether it belongs to one server.
        for_one_server: bool,
    },
    /// A value is not of its key's kind.
    #[error("{key} cannot be {value:?}: {cause}")]
    #[non_exhaustive]
    Value {
        /// The key.
        key: &'static str,
        /// The value.
        value: String,
        /// What to write instead.
        cause: BadValue,
    },
    /// The fault is among one server's own settings.
    #[error("for the server {0}, {1}")]
    OfServer(Address, Box<Self>),
}

fn known_keys() -> String {
    Vec::from_iter(Key::ALL.iter().map(|key| key.name)).join(", ")
}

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
        let (object, name) = (self.object(server), plain(name));
        let before = object.len();
        object.retain(|other, _| plain(other) != name);
        object.len() < before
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

fn apply(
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

/// The settings that are in force.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Document {
    draft: Draft,
    version: u32,
    service: Settings,
    servers: BTreeMap<Address, Settings>,
    faults: Vec<SettingsError>,
}

impl Document {
    pub(crate) fn new(draft: Draft, version: u32) -> Self {
        let (mut service, mut servers) = (Settings::default(), BTreeMap::new());
        let mut faults = Vec::new();
        // The service's entries come first, so each server's are laid over all of them.
        for (server, name, text) in draft.entries() {
            let Ok(key) = name.parse() else { continue };
            let to = match server {
                Some(address) => servers.entry(address.clone()).or_insert_with(|| service.clone()),
                None => &mut service,
            };
            faults.extend(apply(to, server, key, &text).err().map(|fault| match server {
                Some(address) => SettingsError::OfServer(address.clone(), fault.into()),
                None => fault,
            }));
        }
        Self { draft, version, service, servers, faults }
    }

    #[doc(hidden)]
    pub fn decode(data: &[u8]) -> Result<Self, SettingsError> {
        Ok(Self::new(Draft::decode(data)?, 0))
    }

    /// What is wrong with each setting that is written but not in force.
    pub fn faults(&self) -> &[SettingsError] {
        &self.faults
    }

    pub(crate) fn faultless(self) -> Result<Self, SettingsError> {
        self.faults.first().cloned().map_or(Ok(self), Err)
    }

    /// Counts the writes. It is 0 while there has been none.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// As it is written.
    pub fn draft(&self) -> &Draft {
        &self.draft
    }

    /// Without the settings of servers other than the one at `address`.
    pub fn only(&self, address: &Address) -> Self {
        let mut document = self.clone();
        document.draft.servers.retain(|other, _| other == address);
        document.servers.retain(|other, _| other == address);
        document
    }

    /// What is set for the whole service.
    pub fn for_service(&self) -> &Settings {
        &self.service
    }

    /// What is set for the server that advertises `address`, or else for the whole service.
    pub fn for_server(&self, address: &Address) -> &Settings {
        self.servers.get(address).unwrap_or(&self.service)
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU32;
    use std::time::Duration;

    use serde_json::json;

    use super::*;

    fn read(text: &str) -> Result<Document, SettingsError> {
        Document::new(Draft::decode(text.as_bytes())?, 1).faultless()
    }

    #[test]
    fn a_servers_own_settings_lie_over_those_of_the_service() {
        let document = read(
            "\u{feff} {\"servers\": {\"db:1\": {\"max_connections\": \"7\", \"weight\": null}},\r\n\
             \"max-connections\": 5, \"rebalance\": false, \"heartbeat\": \"1s 500ms\", \"later\": []}\r\n",
        );
        let (document, server) = (document.unwrap(), |text: &str| text.parse().unwrap());
        let service = Settings {
            max_connections: NonZeroU32::new(5),
            rebalance: Some(false),
            heartbeat: Some(Duration::from_millis(1500)),
            ..Settings::default()
        };
        assert_eq!(document.for_server(&server("db:2")), &service);
        let own = Settings { max_connections: NonZeroU32::new(7), ..service };
        assert_eq!(document.for_server(&server("db:1")), &own);
        assert_eq!(read(" \n").unwrap().for_service(), &Settings::default());
    }

    #[test]
    fn an_edit_keeps_what_it_does_not_know_and_replaces_other_spellings() {
        let mut draft = Draft::decode(br#"{"later": [1], "MAX_CONNECTIONS": 5}"#).unwrap();
        let (server, key) = ("db:1".parse().unwrap(), |name: &str| name.parse().unwrap());
        draft.set(None, key("max-connections"), " 6 ").unwrap();
        draft.set(Some(&server), key("rebalance-tolerance"), "2.5 %").unwrap();
        let own = json!({ "db:1": { "rebalance-tolerance": "2.5 %" } });
        assert_eq!(draft.to_json(), json!({ "later": [1], "max-connections": 6, "servers": own }));

        assert!(draft.unset(Some(&server), "rebalance_tolerance") && draft.unset(None, "later"));
        assert_eq!(draft.to_json(), json!({ "max-connections": 6 }));
    }

    #[test]
    fn each_fault_is_named_in_words_that_are_safe_to_log() {
        for (text, cause) in [
            ("weight: 2", "is not JSON"),
            ("[]", "the document is not a JSON object"),
            (&" ".repeat(MAX_BYTES + 1), "is over 262144 bytes"),
            (r#"{"servers": 1}"#, "\"servers\" is not a JSON object"),
            (r#"{"servers": {"\u001b": {}}}"#, "is not host:port"),
            (r#"{"weight": 2}"#, "for one server only"),
            (r#"{"servers": {"db:1": {"heartbeat": "1s"}}}"#, "for the whole service only"),
            (r#"{"servers": {"db:1": {"weight": 0}}}"#, "db:1, weight cannot be \"0\": write a"),
            (r#"{"drain-timeout": 10}"#, "with its unit"),
            (r#"{"rebalance-tolerance": 0.01}"#, "with its sign"),
            (r#"{"rebalance-rate": "NaN"}"#, "sessions a second"),
            (r#"{"rebalance": "\u001b[2J"}"#, "on or off"),
        ] {
            let error = read(text).unwrap_err().to_string();
            assert!(error.contains(cause) && !error.contains(char::is_control), "{error}");
        }
    }
}
