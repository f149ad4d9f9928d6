//! The one description of a service that its servers and its clients share.

use std::time::Duration;

use zklb_net::ParseError;
use zklb_zk::{Config, ConnectString, NodePath, ZooKeeper};

use crate::settings::MAX_RECORD;

const DEFAULT_REGISTRY_PATH: &str = "/services";

/// A named set of interchangeable servers, and where in ZooKeeper they register.
#[derive(Clone, Debug)]
pub struct Service {
    zk: Box<Config>,
    /// The session to use in place of one of its own.
    pub(crate) session: Option<Box<ZooKeeper>>,
    pub(crate) registry_path: NodePath,
    name: String,
    /// `name`, checked to be valid as one segment of a path.
    segment: NodePath,
    pub(crate) max_record: usize,
}

impl Service {
    /// The service `name` under `/services`, on the ensemble that `connect_string` names.
    pub fn new(connect_string: &str, name: &str) -> Result<Self, ParseError> {
        Self::on(Config::new(connect_string.parse()?), name)
    }

    /// Like [`Self::new`], on an ensemble that takes credentials or TLS.
    pub fn on(zk: Config, name: &str) -> Result<Self, ParseError> {
        let name = name.trim();
        Ok(Self {
            zk: zk.into(),
            session: None,
            registry_path: DEFAULT_REGISTRY_PATH.parse()?,
            name: name.into(),
            segment: NodePath::default().child(name)?,
            max_record: (MAX_RECORD.default)(),
        })
    }

    /// The folder that holds all services. Curator calls it the base path.
    pub fn registry_path(mut self, path: NodePath) -> Self {
        self.registry_path = path;
        self
    }

    /// How long the record of a dead server lingers. The default is 6 s. Failover does not wait
    /// for it. This takes the service off a [shared](Config::shared) session, so set it on that `Config` instead.
    pub fn session_timeout(mut self, timeout: Duration) -> Self {
        *self.zk = self.zk.session_timeout(timeout);
        self
    }

    /// Readers skip a record of more bytes than this. The default is 64 KiB.
    pub fn max_record(mut self, bytes: usize) -> Self {
        self.max_record = bytes;
        self
    }

    /// Makes its servers and clients use a session that is already open on the same ensemble. Closing one of them
    /// removes only its own znodes. Unlike [`Config::shared`], this adds no lease, and so no periodic writes.
    pub fn with_session(mut self, session: ZooKeeper) -> Self {
        self.session = Some(session.into());
        self
    }

    /// The service's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The ensemble.
    pub fn ensemble(&self) -> &ConnectString {
        self.zk.ensemble()
    }

    /// How it reaches the ensemble, for locks or elections on the same one.
    pub fn zookeeper(&self) -> &Config {
        &self.zk
    }

    /// The control folder, under `/zklb`. Services of one name under different registry paths are different services,
    /// so each has its own.
    pub(crate) fn control_folder(&self) -> NodePath {
        let control_folder = segment("zklb").join(&self.segment);
        match self.registry_path.as_str() {
            DEFAULT_REGISTRY_PATH => control_folder,
            _ => control_folder.join(&segment("under")).join(&self.registry_path),
        }
    }

    pub(crate) fn control_node(&self, name: &'static str) -> NodePath {
        self.control_folder().join(&segment(name))
    }

    /// The service called `name` under the same registry path.
    pub(crate) fn sibling(&self, name: &str) -> Result<Self, ParseError> {
        Ok(Self { name: name.into(), segment: NodePath::default().child(name)?, ..self.clone() })
    }

    /// The folder of the records.
    pub(crate) fn folder(&self) -> NodePath {
        self.registry_path.join(&self.segment)
    }
}

fn segment(name: &'static str) -> NodePath {
    NodePath::default().child(name).unwrap_or_default()
}
