//! Sessions, as a client.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use pyo3::prelude::*;
use zklb_client::{Bytes, Event, Request};

use crate::arguments::{Payload, Placement, Seconds, Tls};
use crate::error::{ConnectError, invalid, of_call, of_connect};
use crate::feed::Feed;
use crate::operation::Operation;
use crate::runtime::{Local, Runtime};
use crate::task::Task;

/// It follows ZooKeeper until it is closed, or until it and all its sessions are dropped.
#[pyclass(frozen)]
pub(crate) struct Client(Local<(zklb_client::Client, Arc<Task>)>);

#[pymethods]
impl Client {
    #[new]
    fn new(placement: Placement, timeout: Option<Seconds>, tls: Option<Tls>) -> PyResult<Self> {
        let _inside = Runtime::get()?.tokio.enter();
        let tls = tls.map(Tls::load).transpose()?;
        let client = placement.builder()?.timeout(timeout.map(|it| it.0)).tls(tls).build();
        let to_close = client.clone();
        let discovery = Task::closing(async move { to_close.close().await })?;
        Ok(Self(Local::new((client, discovery))))
    }

    /// Gives the session, and its events if they are wanted.
    fn connect(
        &self,
        key: Option<Payload>,
        credentials: Option<Payload>,
        allows_cleartext: bool,
        wants_events: bool,
    ) -> PyResult<Operation> {
        let (mut client, discovery) = self.0.with(|it| Ok(it.clone()))?;
        if discovery.is_stopped() {
            return Err(ConnectError::new_err("the client is closed"));
        }
        if let Some(Payload(key)) = key {
            client = client.with_key(key);
        }
        let credentials = credentials.map(|it| Arc::new(Mutex::new(it.0)));
        if let Some(shared) = credentials.clone() {
            let current = move || shared.lock().clone();
            client = match allows_cleartext {
                true => client.with_cleartext_credentials(current),
                false => client.with_credentials(current),
            };
        }
        Operation::new(async move {
            let (session, events) = client.connect_with_events().await.map_err(of_connect)?;
            let events = wants_events.then(|| Feed::new(events.map(describe).map(Ok), of_call));
            Ok((Session(Local::new(Open { session, credentials, _discovery: discovery })), events))
        })
    }

    fn close(&self) -> PyResult<Operation> {
        self.0.with(|(_, discovery)| discovery.stop())
    }
}

/// The fields of a `zklb.Event`: its kind, its payload, the session's server and a cause.
fn describe(event: Event) -> (&'static str, Vec<u8>, Option<String>, Option<String>) {
    let (kind, server, cause) = match event {
        Event::Push(payload) => return ("push", payload.into(), None, None),
        Event::CatchUp => ("catch-up", None, None),
        Event::Moved { to, .. } => ("moved", Some(to), None),
        Event::Lost { server, cause, .. } => ("lost", Some(server), Some(cause)),
        Event::Resumed { to, cause, .. } => ("resumed", Some(to), Some(cause)),
        _ => ("other", None, None),
    };
    (kind, Vec::new(), server.map(|it| it.to_string()), cause.map(|it| it.to_string()))
}

#[pyclass(frozen)]
pub(crate) struct Session(Local<Open>);

struct Open {
    session: zklb_client::Session,
    credentials: Option<Arc<Mutex<Bytes>>>,
    _discovery: Arc<Task>,
}

type Metadata = Option<BTreeMap<String, String>>;

fn request(
    payload: Payload,
    idempotent: bool,
    timeout: Option<Seconds>,
    metadata: Metadata,
) -> Request {
    let mut request =
        if idempotent { Request::idempotent(payload.0) } else { Request::new(payload.0) };
    if let Some(Seconds(timeout)) = timeout {
        request = request.timeout(timeout);
    }
    metadata.iter().flatten().fold(request, |request, (key, value)| request.metadata(key, value))
}

impl Session {
    fn handle(&self) -> PyResult<zklb_client::Session> {
        self.0.with(|open| Ok(open.session.clone()))
    }
}

#[pymethods]
impl Session {
    fn id(&self) -> PyResult<String> {
        Ok(self.handle()?.id().to_string())
    }

    fn server(&self) -> PyResult<Option<String>> {
        Ok(self.handle()?.server().map(|server| server.to_string()))
    }

    fn call(
        &self,
        payload: Payload,
        idempotent: bool,
        timeout: Option<Seconds>,
        metadata: Metadata,
    ) -> PyResult<Operation> {
        let request = request(payload, idempotent, timeout, metadata);
        let session = self.handle()?;
        Operation::new(async move { session.call(request).await.map_err(of_call) })
    }

    /// The request is sent when the first part is asked for.
    fn stream(
        &self,
        payload: Payload,
        idempotent: bool,
        timeout: Option<Seconds>,
        metadata: Metadata,
    ) -> PyResult<Feed> {
        let request = request(payload, idempotent, timeout, metadata);
        let session = self.handle()?;
        let parts = stream::once(async move { session.stream(request).await }).try_flatten();
        Ok(Feed::new(parts, of_call))
    }

    fn renew_credentials(&self, renewed: Payload) -> PyResult<()> {
        self.0.with(|open| {
            let missing = || invalid("the session was opened without credentials");
            *open.credentials.as_ref().ok_or_else(missing)?.lock() = renewed.0;
            Ok(())
        })
    }

    fn close(&self) -> PyResult<Operation> {
        let session = self.handle()?;
        Operation::new(session.close().map(Ok))
    }
}
