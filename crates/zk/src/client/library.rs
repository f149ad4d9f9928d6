//! The backend of a real build: [`Connection`] on the crate `zookeeper-client`.

#[path = "library/connect.rs"]
mod connect;
#[path = "library/convert.rs"]
mod convert;

use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use zookeeper_client as zk;

use self::connect::TaskSlot;
use super::acl::Acl;
use super::error::{Error, MultiError};
use super::types::{CreateMode, Data, Operation, Session, Stat, Watch};
use super::{Client, ConnectOptions, Connection, Reply};

pub(super) async fn connect(options: ConnectOptions) -> Result<Client, Error> {
    let (client, task, lost) = connect::open(&options).await.map_err(convert::error)?;
    let session = Session {
        id: client.session_id().0,
        timeout: client.session_timeout(),
        password: Arc::new(client.clone().into_session()),
    };
    let acl = options.acl.iter().map(convert::to_acl).collect();
    Ok(Client::new(Library { client, session, acl, lost, task }))
}

struct Library {
    client: zk::Client,
    session: Session,
    acl: Vec<zk::Acl>,
    lost: CancellationToken,
    task: Arc<TaskSlot>,
}

impl Library {
    /// Converts the library's reply to ours.
    fn reply<'a, T, U>(
        &'a self,
        reply: impl Future<Output = Result<T, zk::Error>> + Send + 'a,
        convert: impl FnOnce(T) -> U + Send + 'a,
    ) -> Reply<'a, U> {
        self.unless_lost(async { reply.await.map(convert).map_err(convert::error) })
    }

    /// Fails `reply` when the connection is lost, since the library no longer answers then.
    fn unless_lost<'a, T, E: From<Error>>(
        &'a self,
        reply: impl Future<Output = Result<T, E>> + Send + 'a,
    ) -> Reply<'a, T, E> {
        Box::pin(async move {
            tokio::select! {
                biased;
                reply = reply => reply,
                () = self.lost.cancelled() => Err(Error::ConnectionLoss.into()),
            }
        })
    }

    fn watch(&self, watcher: zk::OneshotWatcher) -> Watch {
        let task = self.task.clone();
        Watch::new(async move {
            // The library's watcher panics if the task is dropped while it is awaited.
            let _task = task;
            convert::event(watcher.changed().await.event_type)
        })
    }

    fn options(&self, mode: CreateMode) -> zk::CreateOptions<'_> {
        convert::to_mode(mode).with_acls(self.acl.as_slice().into())
    }
}

impl Connection for Library {
    fn session(&self) -> &Session {
        &self.session
    }

    fn lost(&self) -> &CancellationToken {
        &self.lost
    }

    fn create<'a>(
        &'a self,
        path: &'a str,
        data: &[u8],
        mode: CreateMode,
    ) -> Reply<'a, (Stat, i64)> {
        let created = self.client.create(path, data, &self.options(mode));
        self.reply(created, |(stat, sequence)| (convert::stat(stat), sequence.into_i64()))
    }

    fn set_data(&self, path: &str, data: &[u8], version: Option<i32>) -> Reply<'_, Stat> {
        self.reply(self.client.set_data(path, data, version), convert::stat)
    }

    fn delete(&self, path: &str, version: Option<i32>) -> Reply<'_, ()> {
        self.reply(self.client.delete(path, version), drop)
    }

    fn multi(&self, operations: &[Operation<'_>]) -> Reply<'_, (), MultiError> {
        let mut request = self.client.new_multi_writer();
        let added = operations.iter().try_for_each(|operation| match *operation {
            Operation::Create(path, data, mode) => {
                request.add_create(path, data, &self.options(mode))
            }
            Operation::SetData(path, data) => request.add_set_data(path, data, None),
            Operation::Delete(path) => request.add_delete(path, None),
            Operation::Check(path) => request.add_check_version(path, -1),
        });
        let sent = added.map(|()| request.commit()).map_err(convert::error);
        self.unless_lost(async { sent?.await.map(drop).map_err(convert::multi_error) })
    }

    fn check_stat(&self, path: &str) -> Reply<'_, Option<Stat>> {
        self.reply(self.client.check_stat(path), |stat| stat.map(convert::stat))
    }

    fn check_and_watch_stat(&self, path: &str) -> Reply<'_, (Option<Stat>, Watch)> {
        let checked = self.client.check_and_watch_stat(path);
        self.reply(checked, |(stat, watcher)| (stat.map(convert::stat), self.watch(watcher)))
    }

    fn get_data(&self, path: &str) -> Reply<'_, Data> {
        self.reply(self.client.get_data(path), |(data, stat)| (data, convert::stat(stat)))
    }

    fn get_and_watch_data(&self, path: &str) -> Reply<'_, (Vec<u8>, Stat, Watch)> {
        let read = self.client.get_and_watch_data(path);
        self.reply(read, |(data, stat, watcher)| (data, convert::stat(stat), self.watch(watcher)))
    }

    fn get_many(&self, paths: &[String]) -> Reply<'_, Vec<Result<Data, Error>>> {
        let mut request = self.client.new_multi_reader();
        // A path that the library refuses is left out of the request, and has that refusal as its result.
        let added = Vec::from_iter(paths.iter().map(|path| request.add_get_data(path)));
        self.reply(request.commit(), |results| {
            let mut results = results.into_iter();
            added
                .into_iter()
                .map(|added| {
                    added.map_err(convert::error).and_then(|()| convert::data(results.next()))
                })
                .collect()
        })
    }

    fn list_children(&self, path: &str) -> Reply<'_, Vec<String>> {
        self.reply(self.client.list_children(path), |names| names)
    }

    fn list_and_watch_children(&self, path: &str) -> Reply<'_, (Vec<String>, Watch)> {
        let listed = self.client.list_and_watch_children(path);
        self.reply(listed, |(names, watcher)| (names, self.watch(watcher)))
    }

    fn list_ephemerals(&self) -> Reply<'_, Vec<String>> {
        self.reply(self.client.list_ephemerals("/"), |paths| paths)
    }

    fn get_acl(&self, path: &str) -> Reply<'_, Vec<Acl>> {
        self.reply(self.client.get_acl(path), |(acl, _)| acl.iter().map(convert::acl).collect())
    }

    fn set_acl(&self, path: &str, acl: &[Acl]) -> Reply<'_, ()> {
        let acl = Vec::from_iter(acl.iter().map(convert::to_acl));
        self.reply(self.client.set_acl(path, &acl, None), drop)
    }

    fn sync(&self) -> Reply<'_, ()> {
        self.reply(self.client.sync("/"), drop)
    }
}
