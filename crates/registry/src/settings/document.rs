//! The settings of a service as they are in force. No I/O.

use std::collections::BTreeMap;

use zklb_net::Address;

use crate::settings::Settings;
use crate::settings::draft::{Draft, apply};
use crate::settings::error::SettingsError;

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
        let mut service = Settings::default();
        let mut servers = BTreeMap::new();
        let mut faults = Vec::new();
        // The service's entries come first, so each server's own settings start from all of them.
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

    /// Reads the data of the settings' znode.
    pub fn decode(data: &[u8]) -> Result<Self, SettingsError> {
        Ok(Self::new(Draft::decode(data)?, 0))
    }

    /// What is wrong with each setting that is written but not in force.
    pub fn faults(&self) -> &[SettingsError] {
        &self.faults
    }

    pub(crate) fn require_valid(self) -> Result<Self, SettingsError> {
        self.faults.first().cloned().map_or(Ok(self), Err)
    }

    /// The number of times that the document has been written.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// The settings as they are stored, including invalid and unknown ones.
    pub fn draft(&self) -> &Draft {
        &self.draft
    }

    /// A copy without the settings of servers other than the one at `address`.
    pub fn only(&self, address: &Address) -> Self {
        let mut document = self.clone();
        document.draft.drop_servers_but(address);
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
    use crate::settings::draft::MAX_BYTES;

    fn read(text: &str) -> Result<Document, SettingsError> {
        Document::new(Draft::decode(text.as_bytes())?, 1).require_valid()
    }

    #[test]
    fn a_servers_own_settings_lie_over_those_of_the_service() {
        let document = read(
            "\u{feff} {\"servers\": {\"db:1\": {\"max_connections\": \"7\", \"weight\": null}},\r\n\
             \"max-connections\": 5, \"rebalance\": false, \"heartbeat\": \"1s 500ms\", \"later\": []}\r\n",
        );
        let document = document.unwrap();
        let server = |text: &str| text.parse().unwrap();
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
        let server = "db:1".parse().unwrap();
        let key = |name: &str| name.parse().unwrap();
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
