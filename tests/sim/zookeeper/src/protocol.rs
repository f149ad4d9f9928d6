//! What the model's client and server say to each other. It is not ZooKeeper's wire format.

use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio_util::bytes::Bytes;
use tokio_util::codec::{Framed, LengthDelimitedCodec};
use turmoil::net::TcpStream;

use crate::types::{CreateMode, CreateSequence, Error, EventType, MultiReadResult, Stat};

/// The first message of a connection.
#[derive(Serialize, Deserialize)]
pub(crate) struct Connect {
    /// The session to resume.
    pub(crate) session: Option<i64>,
    pub(crate) timeout: Duration,
    /// The watches to restore, and the last transaction that the client has heard of.
    pub(crate) watches: (Vec<Watch>, i64),
}

/// The session and the timeout that it is granted, or `None` if the one to resume has expired.
pub(crate) type Connected = Option<(i64, Duration)>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Watch {
    /// On a znode that did not exist.
    Creation(String),
    Data(String),
    Children(String),
}

impl Watch {
    pub(crate) fn fires_on(&self, event: EventType, path: &str) -> bool {
        use EventType::{NodeChildrenChanged, NodeCreated, NodeDataChanged, NodeDeleted};
        match (self, event) {
            (Self::Creation(own), NodeCreated)
            | (Self::Data(own), NodeDataChanged | NodeDeleted)
            | (Self::Children(own), NodeChildrenChanged | NodeDeleted) => own == path,
            _ => false,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    /// All or nothing.
    Write(Vec<Operation>),
    Stat {
        path: String,
        watch: bool,
    },
    Data {
        path: String,
        watch: bool,
    },
    Children {
        path: String,
        watch: bool,
    },
    ManyData(Vec<String>),
    Ephemerals,
    Ping,
    Close,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Operation {
    Create { path: String, data: Vec<u8>, mode: CreateMode },
    Set { path: String, data: Vec<u8>, version: Option<i32> },
    Delete { path: String, version: Option<i32> },
    Check { path: String, version: Option<i32> },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Response {
    /// What the last operation made, or the index of the one that failed.
    Written(Result<(Stat, CreateSequence), (usize, Error)>),
    Stat(Option<Stat>),
    Data(Result<(Vec<u8>, Stat), Error>),
    Children(Result<Vec<String>, Error>),
    ManyData(Vec<MultiReadResult>),
    Done,
}

/// Responses come in the order of their requests, and after the events of all that they show.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    Response { zxid: i64, response: Response, watch: Option<Watch> },
    Event(EventType, String),
}

/// Typed messages on a connection. `None` is a connection that has ended.
pub(crate) struct Channel(Framed<TcpStream, LengthDelimitedCodec>);

impl Channel {
    pub(crate) fn new(stream: TcpStream) -> Self {
        Self(Framed::new(stream, LengthDelimitedCodec::new()))
    }

    pub(crate) async fn send(&mut self, message: &impl Serialize) -> Option<()> {
        self.0.send(Bytes::from(postcard::to_allocvec(message).unwrap())).await.ok()
    }

    pub(crate) async fn recv<T: DeserializeOwned>(&mut self) -> Option<T> {
        Some(postcard::from_bytes(&self.0.next().await?.ok()?).unwrap())
    }
}
