//! What the model's client and server say to each other. It is not ZooKeeper's wire format.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use turmoil::net::TcpStream;
use zklb_zk::{CreateMode, Data, Error, Event, MultiError, Stat};

/// The first message of a connection.
pub(super) struct Connect {
    /// The session to resume.
    pub(super) session: Option<i64>,
    pub(super) timeout: Duration,
}

/// The session and the timeout that it is granted, or `None` if the one to resume has expired.
pub(super) type Connected = Option<(i64, Duration)>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Watch {
    /// A watch on a znode that did not exist.
    Creation(String),
    Data(String),
    Children(String),
}

impl Watch {
    pub(super) fn fires_on(&self, event: Event, path: &str) -> bool {
        match (self, event) {
            (Self::Creation(own), Event::Created)
            | (Self::Data(own), Event::DataChanged | Event::Deleted)
            | (Self::Children(own), Event::ChildrenChanged | Event::Deleted) => own == path,
            _ => false,
        }
    }
}

#[derive(Debug)]
pub(super) enum Request {
    /// A transaction.
    Write(Vec<Write>),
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

#[derive(Debug)]
pub(super) enum Write {
    Create { path: String, data: Vec<u8>, mode: CreateMode },
    Set { path: String, data: Vec<u8>, version: Option<i32> },
    Delete { path: String, version: Option<i32> },
    Check { path: String },
}

#[derive(Debug)]
pub(super) enum Response {
    /// The stat and the sequence number that the last write made.
    Written(Result<(Stat, i64), MultiError>),
    Stat(Option<Stat>),
    Data(Result<Data, Error>),
    Children(Result<Vec<String>, Error>),
    ManyData(Vec<Result<Data, Error>>),
    Done(()),
}

/// Responses come in the order of their requests, and after the events of all that they show.
#[derive(Debug)]
pub(super) enum Message {
    Response { response: Response, watch: Option<Watch> },
    Event(Event, String),
}

thread_local! {
    /// The messages that have been sent and not received, by number.
    static IN_TRANSIT: RefCell<BTreeMap<u64, Box<dyn Any>>> = RefCell::default();
    static LAST_NUMBER: Cell<u64> = Cell::default();
}

/// Frees the messages that broken connections never delivered.
pub(super) fn forget_messages() {
    IN_TRANSIT.take();
}

/// Typed messages on a connection. `None` means that the connection has ended.
///
/// All hosts run in one thread, so nothing is serialised: only a message's number crosses the network.
pub(super) struct Channel(pub(super) TcpStream);

impl Channel {
    pub(super) async fn send(&mut self, message: impl Any) -> Option<()> {
        let number = LAST_NUMBER.get() + 1;
        LAST_NUMBER.set(number);
        IN_TRANSIT.with_borrow_mut(|messages| messages.insert(number, Box::new(message)));
        self.0.write_u64(number).await.ok()
    }

    /// Safe to cancel, because turmoil never splits the eight bytes of a write.
    pub(super) async fn recv<T: Any>(&mut self) -> Option<T> {
        let number = self.0.read_u64().await.ok()?;
        let message = IN_TRANSIT.with_borrow_mut(|messages| messages.remove(&number));
        Some(*message.unwrap().downcast().unwrap())
    }
}
