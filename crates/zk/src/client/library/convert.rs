//! Conversions between the library's types and ours. Those named `to_…` make the library's.

use zookeeper_client as zk;

use crate::client::acl::{Acl, Permission};
use crate::client::error::{Error, MultiError};
use crate::client::types::{CreateMode, Data, Event, Stat};

const RIGHTS: [(Permission, zk::Permission); 5] = [
    (Permission::READ, zk::Permission::READ),
    (Permission::WRITE, zk::Permission::WRITE),
    (Permission::CREATE, zk::Permission::CREATE),
    (Permission::DELETE, zk::Permission::DELETE),
    (Permission::ADMIN, zk::Permission::ADMIN),
];

pub(super) fn error(error: zk::Error) -> Error {
    match error {
        zk::Error::NoHosts | zk::Error::Timeout => Error::Unreachable,
        zk::Error::ConnectionLoss => Error::ConnectionLoss,
        // A reset or a silent node arrives as `Custom`.
        zk::Error::Custom(_) | zk::Error::SessionMoved | zk::Error::Throttled => {
            Error::Interrupted(error.to_string())
        }
        zk::Error::SessionExpired => Error::SessionExpired,
        zk::Error::ClientClosed => Error::ClientClosed,
        zk::Error::NoNode => Error::NoNode,
        zk::Error::NodeExists => Error::NodeExists,
        zk::Error::BadVersion => Error::BadVersion,
        zk::Error::NotEmpty => Error::NotEmpty,
        zk::Error::NoChildrenForEphemerals => Error::NoChildrenForEphemerals,
        zk::Error::NoAuth => Error::NoAuth,
        zk::Error::AuthFailed => Error::AuthFailed,
        zk::Error::InvalidAcl => Error::InvalidAcl,
        _ => Error::Other(error.to_string()),
    }
}

pub(super) fn multi_error(failure: zk::MultiWriteError) -> MultiError {
    match failure {
        zk::MultiWriteError::OperationFailed { index, source } => {
            MultiError { index: Some(index), cause: error(source) }
        }
        zk::MultiWriteError::RequestFailed { source } => error(source).into(),
    }
}

pub(super) fn stat(stat: zk::Stat) -> Stat {
    let zk::Stat {
        czxid, mzxid, pzxid, ctime, mtime, version, ephemeral_owner, num_children, ..
    } = stat;
    Stat { czxid, mzxid, pzxid, ctime, mtime, version, ephemeral_owner, num_children }
}

pub(super) fn data(result: Option<zk::MultiReadResult>) -> Result<Data, Error> {
    match result {
        Some(zk::MultiReadResult::Data { data, stat: theirs }) => Ok((data, stat(theirs))),
        Some(zk::MultiReadResult::Error { err }) => Err(error(err)),
        _ => Err(Error::Other("ZooKeeper's reply does not match the request".into())),
    }
}

/// `None` for the event that says that the session has ended.
pub(super) fn event(event: zk::EventType) -> Option<Event> {
    match event {
        zk::EventType::NodeCreated => Some(Event::Created),
        zk::EventType::NodeDeleted => Some(Event::Deleted),
        zk::EventType::NodeDataChanged => Some(Event::DataChanged),
        zk::EventType::NodeChildrenChanged => Some(Event::ChildrenChanged),
        zk::EventType::Session => None,
    }
}

pub(super) fn to_mode(mode: CreateMode) -> zk::CreateMode {
    match mode {
        CreateMode::Persistent => zk::CreateMode::Persistent,
        CreateMode::Ephemeral => zk::CreateMode::Ephemeral,
        CreateMode::EphemeralSequential => zk::CreateMode::EphemeralSequential,
        CreateMode::Container => zk::CreateMode::Container,
    }
}

pub(super) fn acl(entry: &zk::Acl) -> Acl {
    let held = RIGHTS.iter().filter(|(_, theirs)| entry.permission().has(*theirs));
    Acl::new(held.fold(Permission::NONE, |all, (ours, _)| all | *ours), entry.scheme(), entry.id())
}

pub(super) fn to_acl(entry: &Acl) -> zk::Acl {
    let held = RIGHTS.iter().filter(|(ours, _)| entry.permission.has(*ours));
    let permission = held.fold(zk::Permission::NONE, |all, (_, theirs)| all | *theirs);
    zk::Acl::new(permission, zk::AuthId::new(&entry.scheme, &entry.id))
}
