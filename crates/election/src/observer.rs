//! Following an election without standing in it.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::stream::{self, BoxStream, Stream, StreamExt};
use zklb_lock::Error;
use zklb_lock::queue::{in_order, resolve, while_reachable};
use zklb_zk::zookeeper_client::{Client, Error as ZkError, OneshotWatcher, Stat};
use zklb_zk::{Config, NodePath, ZooKeeper, children, watch_children};

/// Someone who stands in an election.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Candidate {
    /// What it stands with.
    pub value: Vec<u8>,
    /// The term that it has, or will have, as leader.
    pub term: u64,
}

impl Candidate {
    fn new(value: Vec<u8>, stat: &Stat) -> Self {
        Self { value, term: stat.czxid as u64 }
    }
}

/// Each leader in turn, or `None` for nobody, as a stream.
pub struct Leaders(BoxStream<'static, Result<Option<Candidate>, Error>>);

impl Leaders {
    /// Waits for the next. After an error it gives [`Error::Closed`]. Safe to cancel.
    pub async fn recv(&mut self) -> Result<Option<Candidate>, Error> {
        self.next().await.unwrap_or(Err(Error::Closed))
    }
}

impl Stream for Leaders {
    type Item = Result<Option<Candidate>, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(cx)
    }
}

impl fmt::Debug for Leaders {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Leaders").finish_non_exhaustive()
    }
}

/// Reads an election. What it tells may be a little old, so it is no licence to act as leader.
///
/// ```no_run
/// use zklb_election::{Config, Observer};
///
/// # async fn example() -> Result<(), zklb_election::Error> {
/// let observer = Observer::open(Config::new("127.0.0.1:2181".parse()?), "/elections/scheduler")?;
/// let mut leaders = observer.leaders();
/// loop {
///     println!("{:?}", leaders.recv().await?);
/// }
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Observer {
    pub(crate) zk: ZooKeeper,
    pub(crate) path: NodePath,
}

impl Observer {
    /// Observes the election at `path` on a session of its own, which writes nothing. Needs a tokio
    /// runtime.
    pub fn open(config: Config, path: &str) -> Result<Self, Error> {
        Self::on(ZooKeeper::open(config), path)
    }

    // For `zklb-web`, which observes on the session that it has.
    #[doc(hidden)]
    pub fn on(zk: ZooKeeper, path: &str) -> Result<Self, Error> {
        Ok(Self { path: resolve(&zk, path)?, zk })
    }

    /// The candidates in the order in which they will lead. The first is the leader.
    pub async fn candidates(&self) -> Result<Vec<Candidate>, Error> {
        let list = |client: Client| async move {
            let mut candidates = Vec::new();
            for name in in_order(&children(&client, &self.path).await?) {
                match client.get_data(&format!("{}/{name}", self.path)).await {
                    Ok((value, stat)) => candidates.push(Candidate::new(value, &stat)),
                    Err(ZkError::NoNode) => {}
                    Err(error) => return Err(error),
                }
            }
            Ok(candidates)
        };
        let listed = async { self.zk.retry(list).await.map_err(|error| self.explain(error)) };
        while_reachable(&self.zk, Some(self.zk.session_timeout()), listed).await
    }

    /// The leader now, and then each change, with `None` for nobody. A leader that comes and goes
    /// between two polls is skipped.
    ///
    /// If ZooKeeper is not there within a session timeout, the stream ends with an error. Later
    /// outages only delay it, but a refusal ends it too.
    pub fn leaders(&self) -> Leaders {
        let next = |(observer, last): (Self, Option<Option<Candidate>>)| async move {
            let leader = match &last {
                None => {
                    while_reachable(&observer.zk, None, observer.leader_other_than(None)).await?
                }
                Some(last) => observer.leader_other_than(Some(last)).await?,
            };
            Ok(Some((leader.clone(), (observer, Some(leader)))))
        };
        Leaders(stream::try_unfold((self.clone(), None), next).fuse().boxed())
    }

    async fn leader_other_than(
        &self,
        last: Option<&Option<Candidate>>,
    ) -> Result<Option<Candidate>, Error> {
        let watch = |client: Client| async move {
            loop {
                match self.watch_leader(&client).await? {
                    (leader, _) if Some(&leader) != last => return Ok(leader),
                    (_, watcher) => watcher.changed().await,
                };
            }
        };
        self.zk.retry(watch).await.map_err(|error| self.explain(error))
    }

    /// While there is a leader only its node is watched, so other candidates wake no observer.
    async fn watch_leader(
        &self,
        client: &Client,
    ) -> Result<(Option<Candidate>, OneshotWatcher), ZkError> {
        loop {
            let (names, children_watcher) = watch_children(client, &self.path).await?;
            let Some(first) = in_order(&names).first().copied() else {
                return Ok((None, children_watcher));
            };
            match client.get_and_watch_data(&format!("{}/{first}", self.path)).await {
                Ok((value, stat, watcher)) => {
                    return Ok((Some(Candidate::new(value, &stat)), watcher));
                }
                Err(ZkError::NoNode) => {}
                Err(error) => return Err(error),
            }
        }
    }

    fn explain(&self, error: ZkError) -> Error {
        Error::from_zookeeper(&self.zk, error, &self.path)
    }
}
