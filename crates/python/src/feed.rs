//! A stream that Python iterates over: the parts of a reply, a session's events, or an election's leaders.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use futures_util::stream::{self, BoxStream, Stream, StreamExt};
use parking_lot::Mutex;
use pyo3::prelude::*;
use tokio_util::sync::CancellationToken;

use crate::error::Error;
use crate::operation::{Operation, Value, value};
use crate::runtime::Local;

#[pyclass(frozen)]
pub(crate) struct Feed(Local<Arc<Shared>>);

struct Shared {
    items: Mutex<Option<BoxStream<'static, PyResult<Value>>>>,
    /// A stream wakes only the last of its readers, so they take turns.
    turn: tokio::sync::Mutex<()>,
    closed: CancellationToken,
}

impl Feed {
    /// After an error it gives that error for ever, so that no reader takes a failed stream for a whole one.
    pub(crate) fn new<T: for<'py> IntoPyObject<'py> + Send + 'static, E: Clone + Send + 'static>(
        items: impl Stream<Item = Result<T, E>> + Send + 'static,
        raise: fn(E) -> PyErr,
    ) -> Self {
        let items = items.flat_map(move |item| match item {
            Ok(item) => stream::iter([Ok(value((item,)))]).left_stream(),
            Err(error) => stream::repeat(error).map(raise).map(Err).right_stream(),
        });
        let items = Mutex::new(Some(items.fuse().boxed()));
        let shared = Shared { items, turn: Default::default(), closed: CancellationToken::new() };
        Self(Local::new(Arc::new(shared)))
    }
}

impl Shared {
    async fn next(self: Arc<Self>) -> PyResult<Value> {
        let next = async {
            let _turn = self.turn.lock().await;
            poll_fn(|cx| {
                self.items.lock().as_mut().map_or(Poll::Pending, |it| it.poll_next_unpin(cx))
            })
            .await
        };
        match self.closed.run_until_cancelled(next).await {
            Some(item) => item.unwrap_or_else(|| Ok(value(None::<()>))),
            None => Err(Error::new_err("it was closed before its end")),
        }
    }
}

#[pymethods]
impl Feed {
    /// Gives the next item in a tuple, or `None` at the end. No item is lost if it is cancelled.
    fn next(&self) -> PyResult<Operation> {
        self.0.with(|shared| Operation::of_value(shared.clone().next()))
    }

    fn close(&self) -> PyResult<()> {
        self.0.with(|shared| {
            shared.closed.cancel();
            *shared.items.lock() = None;
            Ok(())
        })
    }
}
