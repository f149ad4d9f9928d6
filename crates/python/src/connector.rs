//! Sockets to the least loaded server.

use std::os::fd::IntoRawFd;
use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use zklb_client::relay::{SocketConnector, StreamGuard};

use crate::arguments::{Payload, Placement};
use crate::error::{ConnectError, of_connect};
use crate::operation::{Operation, Value};
use crate::runtime::{Local, Runtime};
use crate::task::Task;

#[pyclass(frozen)]
pub(crate) struct Connector(Local<(SocketConnector, Arc<Task>)>);

/// A socket counts as its server's load until this is dropped.
#[pyclass(frozen)]
pub(crate) struct Claim {
    _guard: Local<Mutex<StreamGuard>>,
}

#[pymethods]
impl Connector {
    #[new]
    fn new(placement: Placement) -> PyResult<Self> {
        let _inside = Runtime::get()?.tokio.enter();
        let connector = SocketConnector::new(placement.builder()?);
        let to_close = connector.clone();
        let discovery = Task::closing(async move { to_close.close().await })?;
        Ok(Self(Local::new((connector, discovery))))
    }

    /// Gives a descriptor, which the caller then owns, and its claim.
    fn connect(&self, key: Option<Payload>) -> PyResult<Operation> {
        let (mut connector, discovery) = self.0.with(|it| Ok(it.clone()))?;
        if discovery.is_stopped() {
            return Err(ConnectError::new_err("the connector is closed"));
        }
        if let Some(Payload(key)) = key {
            connector = connector.with_key(key);
        }
        Operation::of_value(async move {
            let _discovery = discovery;
            let (guard, transport) = connector.connect().await.map_err(of_connect)?;
            let socket = transport.into_parts().0.into_std()?;
            let claim = Claim { _guard: Local::new(Mutex::new(guard)) };
            Ok(Box::new(|py: Python<'_>| (socket.into_raw_fd(), claim).into_py_any(py)) as Value)
        })
    }

    fn close(&self) -> PyResult<Operation> {
        self.0.with(|(_, discovery)| discovery.stop())
    }
}
