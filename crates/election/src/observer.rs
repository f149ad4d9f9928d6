//! Following an election without being a candidate.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::stream::{self, BoxStream, Stream, StreamExt};
use zklb_lock::Error;
use zklb_lock::inspect::{Entry, Inspector};
use zklb_zk::{Config, ZooKeeper};

/// A candidate in an election.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Candidate {
    /// The value that it campaigns with.
    pub value: Vec<u8>,
    /// The term that it has, or will have, as leader.
    pub term: u64,
}

impl Candidate {
    fn new(entry: Entry) -> Self {
        Self { value: entry.data, term: entry.token }
    }
}

/// Each leader in turn, or `None` for nobody, as a stream.
pub struct Leaders(BoxStream<'static, Result<Option<Candidate>, Error>>);

impl Leaders {
    /// Waits for the next change of leader. After an error it gives [`Error::Closed`]. Safe to cancel.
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

/// Reads an election. What it reports may be slightly out of date, so a process must not act as leader because of it.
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
pub struct Observer(Inspector);

impl Observer {
    /// Observes the election at `path` on a session of its own, which writes nothing. Needs a tokio
    /// runtime.
    pub fn open(config: Config, path: &str) -> Result<Self, Error> {
        Self::with_session(ZooKeeper::open(config), path)
    }

    /// Observes the election at `path` on a session that is already open, such as [`Locks::session`](crate::Locks::session).
    pub fn with_session(session: ZooKeeper, path: &str) -> Result<Self, Error> {
        Inspector::new(session, path).map(Self)
    }

    /// The candidates in the order in which they will lead. The first is the leader.
    pub async fn candidates(&self) -> Result<Vec<Candidate>, Error> {
        Ok(self.0.entries().await?.into_iter().map(Candidate::new).collect())
    }

    /// The leader now, and then each change, with `None` for nobody. A leader that comes and goes
    /// between two polls is skipped.
    ///
    /// If ZooKeeper is not there within a session timeout, the stream ends with an error. Later
    /// outages only delay it, but a refusal ends it too.
    pub fn leaders(&self) -> Leaders {
        let next = |(queue, last): (Inspector, Option<Option<Entry>>)| async move {
            let leader = match &last {
                None => queue.first().await?,
                Some(last) => queue.first_after(last).await?,
            };
            Ok(Some((leader.clone().map(Candidate::new), (queue, Some(leader)))))
        };
        Leaders(stream::try_unfold((self.0.clone(), None), next).fuse().boxed())
    }
}
