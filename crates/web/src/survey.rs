//! Reads the state of whole services from ZooKeeper, for `zklb status` and the dashboard.
//!
//! A survey polls, because a watch on the records would be woken by every change of a count.

mod server;

use std::collections::HashMap;

use futures_util::future::try_join_all;
use serde::Serialize;
use zklb_election::Observer;
use zklb_registry::{
    Address, Error, Folder, KeptOrder, Leadership, ListenerRecord, Listeners, Locality, Registry,
    Service,
};

pub use self::server::ServerStatus;

/// One service at one moment. Scripts rely on the JSON of these fields.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ServiceStatus {
    /// Its name.
    pub service: String,
    /// Its servers, in order of address.
    pub servers: Vec<ServerStatus>,
    /// The address of the elected server, if the service is active/standby.
    pub leader: Option<String>,
    /// The addresses of the other candidates, next in line first.
    pub standbys: Vec<String>,
    /// The servers of a database that claim to be the primary, while none of them gets writes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub disputed: Vec<String>,
    /// The addresses under an order to drain that outlasts restarts, whether or not a server is listed there.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub kept_drains: Vec<String>,
    /// The listeners and connectors that use it, in order of host.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub listeners: Vec<ListenerStatus>,
    /// Why ZooKeeper does not show all of it.
    pub error: Option<String>,
}

impl ServiceStatus {
    /// Whether ZooKeeper has nothing at all to show of it.
    pub fn is_blank(&self) -> bool {
        *self == Self { service: self.service.clone(), ..Self::default() }
    }
}

/// What a listener or a connector publishes about itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ListenerStatus {
    /// The name of its machine.
    pub host: Option<String>,
    /// Its version of zklb.
    pub version: Option<String>,
    /// Where a listener takes connections.
    pub listen: Option<String>,
    /// Where its metrics are, as `host:port`.
    pub admin: Option<String>,
}

impl ListenerStatus {
    fn of(ListenerRecord { host, version, listen, admin, .. }: ListenerRecord) -> Self {
        Self {
            host,
            version,
            listen: listen.as_ref().map(Address::to_string),
            admin: admin.as_ref().map(Address::to_string),
        }
    }
}

/// Why ZooKeeper could not be read at all.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(transparent)]
pub struct SurveyError(Error);

/// Reads one service, or all of them, over one ZooKeeper session.
///
/// ```no_run
/// use zklb_web::{Service, Survey, dashboard};
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let mut survey = Survey::all(Service::new("127.0.0.1:2181", "work")?);
/// for service in survey.read().await? {
///     println!("{} has {} servers", service.service, service.servers.len());
/// }
/// let listener = tokio::net::TcpListener::bind("127.0.0.1:8080").await?;
/// tokio::spawn(async move { dashboard(listener, &mut survey).await });
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Survey {
    registry: Registry,
    all: bool,
    /// The readers of each service. They are kept between reads, so that a bad record is warned of once, and a
    /// listener's record is read once.
    folders: HashMap<String, (Folder, Listeners)>,
}

impl Survey {
    /// Surveys `service`. Needs a tokio runtime.
    pub fn of(service: Service) -> Self {
        Self { registry: Registry::open(service), all: false, folders: HashMap::new() }
    }

    /// Surveys every service under the registry path of `service`. Needs a tokio runtime.
    pub fn all(service: Service) -> Self {
        Self { all: true, ..Self::of(service) }
    }

    /// The services as they are now. It gives up on ZooKeeper after one to three session timeouts.
    pub async fn read(&mut self) -> Result<Vec<ServiceStatus>, SurveyError> {
        let services = if self.all {
            self.registry.services().await.map_err(SurveyError)?
        } else {
            vec![self.registry.clone()]
        };
        let mut folder = |registry: &Registry| {
            let name = registry.service().name();
            let new = || (Folder::new(registry), Listeners::new(registry));
            (name.into(), self.folders.remove(name).unwrap_or_else(new))
        };
        self.folders = services.iter().map(&mut folder).collect();
        let read = |registry| read_service(registry, &self.folders[name_of(registry)]);
        try_join_all(services.iter().map(read)).await.map_err(SurveyError)
    }

    /// If no server has ever registered under the surveyed service, returns the names of the other services as a list
    /// in words, the closest first.
    pub async fn others_if_unknown(&self) -> Result<Option<String>, SurveyError> {
        self.registry.others_if_unknown().await.map_err(SurveyError)
    }

    /// Ends the ZooKeeper session.
    pub async fn close(&self) {
        self.registry.close().await;
    }
}

fn name_of(registry: &Registry) -> &str {
    registry.service().name()
}

/// Reads one service. If part of it cannot be read, that goes into its `error`, so that the other services are still
/// shown. Only the loss of ZooKeeper fails the whole survey.
async fn read_service(
    registry: &Registry,
    (folder, listeners): &(Folder, Listeners),
) -> Result<ServiceStatus, Error> {
    let mut status = ServiceStatus { service: name_of(registry).into(), ..Default::default() };
    let candidates = async {
        let path = registry.election_path();
        Observer::with_session(registry.zookeeper().clone(), &path)?.candidates().await
    };
    let (snapshot, candidates, kept, listeners) =
        tokio::join!(folder.read(), candidates, KeptOrder::list(registry), listeners.read());
    match listeners {
        Ok(listeners) => status.listeners = listeners.into_iter().map(ListenerStatus::of).collect(),
        Err(error) => status.error = Some(error.to_string()),
    }
    match kept {
        Ok(kept) => status.kept_drains = kept.iter().map(|it| it.address.to_string()).collect(),
        Err(error) => status.error = Some(error.to_string()),
    }
    match candidates {
        Ok(candidates) => {
            let address = |value| str::from_utf8(value).ok()?.parse::<Address>().ok();
            let mut addresses = (candidates.iter())
                .map(|candidate| address(&candidate.value).map_or("?".into(), |a| a.to_string()));
            status.leader = addresses.next();
            status.standbys = addresses.collect();
        }
        Err(error) => status.error = Some(error.to_string()),
    }
    match snapshot {
        Ok(snapshot) => {
            let locality = Locality::new(registry.service().ensemble());
            let entries = snapshot.entries().iter();
            if let Leadership::Disputed(claimants) =
                Leadership::among(entries.clone().map(|it| &it.record), None)
            {
                status.disputed = claimants.iter().map(|it| it.address.to_string()).collect();
            }
            status.servers = entries.map(|entry| ServerStatus::of(entry, &locality)).collect();
        }
        Err(error @ (Error::Unreachable { .. } | Error::Rejected { .. })) => return Err(error),
        Err(error) => status.error = Some(error.to_string()),
    }
    Ok(status)
}
