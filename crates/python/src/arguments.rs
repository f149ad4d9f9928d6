//! Python's arguments, and the classes of `zklb.settings`, as the libraries' own types.

use std::path::PathBuf;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyString;
use zklb_client::{Builder, Bytes, Client, ClientTls, Config, Credentials, Service};
use zklb_registry::settings::POLICY;
use zklb_registry::settings::value::YEAR;

use crate::error::invalid;

/// A time that Python gives as a number of seconds. More than a year counts as a year.
#[derive(Clone, Copy)]
pub(crate) struct Seconds(pub(crate) Duration);

impl<'py> FromPyObject<'_, 'py> for Seconds {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let seconds: f64 = object.extract()?;
        let time = Duration::try_from_secs_f64(seconds.clamp(f64::MIN, YEAR.as_secs_f64()));
        time.map(Self).map_err(|_| invalid(format!("a time is 0 or more seconds, not {seconds}")))
    }
}

/// `bytes`, a `bytearray`, or a `str` as UTF-8. It is a copy, so that any thread can drop it without the GIL.
pub(crate) struct Payload(pub(crate) Bytes);

impl<'py> FromPyObject<'_, 'py> for Payload {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        Ok(Self(match object.is_instance_of::<PyString>() {
            true => object.extract::<String>()?.into(),
            false => Bytes::copy_from_slice(&object.extract::<PyBackedBytes>()?),
        }))
    }
}

#[derive(FromPyObject)]
pub(crate) struct Tls {
    ca: PathBuf,
    cert: Option<PathBuf>,
    key: Option<PathBuf>,
    server_name: Option<String>,
}

impl Tls {
    pub(crate) fn load(self) -> PyResult<ClientTls> {
        let mut tls = ClientTls::builder(self.ca);
        match (self.cert, self.key) {
            (Some(cert), key) => tls = tls.identity(&cert, key.as_ref().unwrap_or(&cert)),
            (None, Some(_)) => return Err(invalid("a key needs a cert")),
            (None, None) => {}
        }
        if let Some(name) = self.server_name {
            tls = tls.server_name(name);
        }
        tls.load().map_err(invalid)
    }
}

#[derive(FromPyObject)]
pub(crate) struct Ensemble {
    hosts: String,
    session_timeout: Seconds,
    user: Option<String>,
    password: Option<String>,
    sasl: bool,
    allow_cleartext_password: bool,
    acl: Option<String>,
    tls: Option<Tls>,
    registry_path: String,
}

impl Ensemble {
    pub(crate) fn config(self) -> PyResult<Config> {
        let credentials = match (self.user, self.password) {
            (Some(user), Some(password)) if self.sasl => Some(Credentials::sasl(&user, password)),
            (Some(user), Some(password)) => Some(Credentials::digest(&user, password)),
            (None, None) => None,
            _ => return Err(invalid("give both a user and a password, or neither")),
        };
        let config = Config::new(self.hosts.parse().map_err(invalid)?)
            .session_timeout(self.session_timeout.0)
            .credentials(credentials.transpose().map_err(invalid)?)
            .grants(self.acl.map(|acl| acl.parse()).transpose().map_err(invalid)?)
            .tls(self.tls.map(Tls::load).transpose()?)
            .allow_cleartext_password(self.allow_cleartext_password);
        if config.exposes_password() {
            return Err(invalid(
                "the password would cross the network in the clear; add tls or sasl=True, or accept that with \
                 allow_cleartext_password=True",
            ));
        }
        Ok(config)
    }

    pub(crate) fn service(self, name: &str) -> PyResult<Service> {
        let registry_path = self.registry_path.parse().map_err(invalid)?;
        Ok(Service::on(self.config()?, name).map_err(invalid)?.registry_path(registry_path))
    }
}

/// The settings that a client and a connector share. Each that is `None` keeps the library's default.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct Placement {
    ensemble: Ensemble,
    service: String,
    policy: Option<String>,
    zone: Option<String>,
    connect_timeout: Option<Seconds>,
    cache_file: Option<PathBuf>,
}

impl Placement {
    pub(crate) fn builder(self) -> PyResult<Builder> {
        let service = self.ensemble.service(&self.service)?;
        let mut builder = Client::builder(service).zone(self.zone.unwrap_or_default());
        if let Some(name) = self.policy {
            let policy =
                POLICY.parse(&name).map_err(|it| invalid(format!("policy {name:?}: {it}")));
            builder = builder.policy(policy?);
        }
        if let Some(Seconds(timeout)) = self.connect_timeout {
            builder = builder.connect_timeout(timeout);
        }
        if let Some(path) = self.cache_file {
            builder = builder.cache_file(path);
        }
        Ok(builder)
    }
}
