//! An echo server that a test can make slow or faulty, and that counts what it runs.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::watch;
use zklb_client::Address;
use zklb_server::{Builder, Rejection, Request};

use crate::doubles::peer::true_count;
use crate::doubles::serving::Serving;

/// How a [`Moody`] server treats each request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mood {
    /// It echoes.
    Well,
    /// It echoes after this long.
    Slow(Duration),
    /// It echoes once the mood has changed.
    Stuck,
    /// It returns an error.
    Failing,
    /// It blames the request.
    Picky,
}

/// A server in the test's own process.
pub struct Moody {
    serving: Serving,
    mood: watch::Sender<Mood>,
    runs: Arc<AtomicU64>,
}

impl Moody {
    /// Starts one that is well.
    pub async fn start(settings: Builder) -> Self {
        let (mood, moods) = watch::channel(Mood::Well);
        let runs = Arc::<AtomicU64>::default();
        let counter = runs.clone();
        let handler = move |request: Request| {
            counter.fetch_add(1, Ordering::Relaxed);
            let mut moods = moods.clone();
            async move {
                let mood = *moods.wait_for(|mood| *mood != Mood::Stuck).await?;
                match mood {
                    Mood::Slow(time) => tokio::time::sleep(time).await,
                    Mood::Failing => return Err("in a bad mood".into()),
                    Mood::Picky => return Err(Rejection::bad_request("not like that").into()),
                    Mood::Well | Mood::Stuck => {}
                }
                Ok(request.into_payload())
            }
        };
        Self {
            serving: Serving::with(settings.stateless(true), move |_| handler.clone()).await,
            mood,
            runs,
        }
    }

    /// Starts `count` of them.
    pub async fn several(count: usize, settings: Builder) -> Vec<Self> {
        let mut servers = Vec::new();
        for _ in 0..count {
            servers.push(Self::start(settings.clone()).await);
        }
        servers
    }

    /// Changes its mood.
    pub fn turn(&self, mood: Mood) {
        self.mood.send_replace(mood);
    }

    /// How many requests have reached its handlers.
    pub fn runs(&self) -> u64 {
        self.runs.load(Ordering::Relaxed)
    }

    /// Its true count.
    pub async fn count(&self) -> u32 {
        true_count(self.address.port()).await
    }
}

impl Deref for Moody {
    type Target = Serving;

    fn deref(&self) -> &Serving {
        &self.serving
    }
}

/// Where each listens.
pub fn addresses(servers: &[Moody]) -> Vec<Address> {
    servers.iter().map(|server| server.address.clone()).collect()
}

/// The true count of each.
pub async fn counts(servers: &[Moody]) -> Vec<u32> {
    let mut counts = Vec::new();
    for server in servers {
        counts.push(server.count().await);
    }
    counts
}
