//! One service's part of ZooKeeper, and the session through which a process reaches it.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tokio::time::timeout;
use zklb_zk::{Client, NodePath, ZooKeeper, children};

use crate::error::Error;
use crate::service::Service;

/// A service, on a ZooKeeper session that its clones share.
#[derive(Clone, Debug)]
pub struct Registry {
    service: Service,
    zk: ZooKeeper,
    pub(crate) has_seen_spring: Arc<AtomicBool>,
}

impl Registry {
    /// Starts connecting in the background. Needs a tokio runtime.
    pub fn open(service: Service) -> Self {
        let zk = match &service.session {
            Some(session) => session.share(),
            None => ZooKeeper::open(service.zookeeper().clone()),
        };
        Self { zk, service, has_seen_spring: Arc::default() }
    }

    /// Like [`Self::open`], on a session that keeps a lease.
    pub(crate) fn open_leased(service: Service) -> Self {
        let zk = ZooKeeper::open_leased(service.zookeeper().clone());
        Self { zk, service, has_seen_spring: Arc::default() }
    }

    /// The service.
    pub fn service(&self) -> &Service {
        &self.service
    }

    /// The session.
    pub fn zookeeper(&self) -> &ZooKeeper {
        &self.zk
    }

    /// Whether the session is connected now.
    pub fn is_connected(&self) -> bool {
        self.zk.current().is_some()
    }

    /// Every service under this one's registry path, in order of name and on this session.
    pub async fn services(&self) -> Result<Vec<Self>, Error> {
        let path = &self.root();
        let mut names = self.ask(path, async |client| children(&client, path).await).await?;
        names.sort();
        let services = names.iter().filter_map(|name| self.service.sibling(name).ok());
        Ok(services.map(|service| Self { service, ..self.clone() }).collect())
    }

    /// Ends the session, and so removes its records. If ZooKeeper is away, they go when the session
    /// times out.
    pub async fn close(&self) {
        self.zk.close().await;
    }

    /// Where active/standby servers hold their election, below any chroot.
    pub fn election_path(&self) -> String {
        self.service.control_node("leader").to_string()
    }

    /// The folder of the records, with any chroot.
    pub fn folder_path(&self) -> String {
        self.folder().to_string()
    }

    /// The lock that a rollout holds from start to end, below any chroot.
    pub fn rollout_lock_path(&self) -> String {
        self.service.control_node("rollout").to_string()
    }

    /// The lock under which a tool decides that a server can be spared, and drains it.
    pub fn drain_lock_path(&self) -> String {
        self.service.control_node("drain-lock").to_string()
    }

    /// The folder of all services.
    pub(crate) fn root(&self) -> NodePath {
        self.zk.resolve(&self.service.registry_path)
    }

    /// The folder of the records.
    pub(crate) fn folder(&self) -> NodePath {
        self.zk.resolve(&self.service.folder())
    }

    /// The folder of the service's other znodes, such as its settings and drain orders.
    pub(crate) fn control_folder(&self) -> NodePath {
        self.zk.resolve(&self.service.control_folder())
    }

    /// The znode `name` in the [control folder](Self::control_folder).
    pub(crate) fn control_node(&self, name: &'static str) -> NodePath {
        self.zk.resolve(&self.service.control_node(name))
    }

    /// Runs `work` on a connected client until it fails or the connection is lost, and returns the error.
    pub(crate) async fn while_connected<Work>(
        &self,
        work: impl FnOnce(Client) -> Work,
    ) -> zklb_zk::Error
    where
        Work: Future<Output = Result<Infallible, zklb_zk::Error>>,
    {
        let Err(error) = self.zk.while_connected(work).await;
        error
    }

    /// Runs `operation` on `path` until ZooKeeper has answered it, for a session timeout at most.
    pub(crate) async fn ask<T, Attempt: Future<Output = Result<T, zklb_zk::Error>>>(
        &self,
        path: &NodePath,
        operation: impl FnMut(Client) -> Attempt,
    ) -> Result<T, Error> {
        let answer = timeout(self.zk.session_timeout(), self.zk.retry(operation)).await;
        let ensemble = || self.zk.ensemble().to_string();
        let answer = answer.map_err(|_| match self.zk.rejection() {
            Some(cause) => Error::Rejected { ensemble: ensemble(), cause },
            None => Error::Unreachable { ensemble: ensemble() },
        })?;
        answer.map_err(|error| Error::Refused {
            path: path.to_string(),
            cause: self.zk.explain(&error),
        })
    }
}
