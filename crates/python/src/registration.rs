//! An observer of a port of the Python process itself.

use std::num::NonZeroU32;
use std::sync::Arc;

use pyo3::prelude::*;
use zklb_client::Address;
use zklb_sidecar::Observer;
use zklb_sidecar::server::{Builder, Server, StreamProtocol};

use crate::arguments::{Ensemble, Seconds};
use crate::error::{Error, invalid};
use crate::operation::Operation;
use crate::runtime::Local;
use crate::task::Task;

/// Each setting that is `None` keeps the library's default.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct ServerSettings {
    ensemble: Ensemble,
    service: String,
    protocol: Option<String>,
    advertise: Option<String>,
    zone: Option<String>,
    weight: Option<NonZeroU32>,
    max_connections: Option<NonZeroU32>,
    drain_timeout: Option<Seconds>,
}

impl ServerSettings {
    fn builder(self) -> PyResult<Builder> {
        let mut builder = Server::builder()
            .register(self.ensemble.service(&self.service)?)
            .stream_protocol(self.protocol.as_deref().map(protocol).transpose()?)
            .zone(self.zone.unwrap_or_default())
            .max_connections(self.max_connections);
        if let Some(host) = self.advertise {
            builder = builder.advertise(host.parse().map_err(invalid)?, None);
        }
        if let Some(weight) = self.weight {
            builder = builder.weight(weight);
        }
        if let Some(Seconds(timeout)) = self.drain_timeout {
            builder = builder.drain_timeout(timeout);
        }
        Ok(builder)
    }
}

fn protocol(name: &str) -> PyResult<StreamProtocol> {
    match name {
        "grpc" => Ok(StreamProtocol::Grpc),
        "http2" => Ok(StreamProtocol::Http2),
        "websocket" => Ok(StreamProtocol::WebSocket),
        "mqtt" => Ok(StreamProtocol::Mqtt),
        _ => Err(invalid(format!("protocol is grpc, http2, websocket or mqtt, not {name:?}"))),
    }
}

/// To drop it is to close it.
#[pyclass(frozen)]
pub(crate) struct Registration(Local<Arc<Task>>);

#[pyfunction]
pub(crate) fn register(host: &str, port: u16, settings: ServerSettings) -> PyResult<Operation> {
    if port == 0 {
        return Err(invalid("give the port that the server is bound to, not 0"));
    }
    let program = Address::new(host.parse().map_err(invalid)?, port);
    let builder = settings.builder()?;
    Operation::new(async move {
        let observer = Observer::new(program, builder).await;
        let observer = observer.map_err(|cause| Error::new_err(cause.to_string()))?;
        Ok(Registration(Local::new(Task::spawn(|stop| observer.serve(stop))?)))
    })
}

#[pymethods]
impl Registration {
    fn close(&self) -> PyResult<Operation> {
        self.0.with(|task| task.stop())
    }
}
