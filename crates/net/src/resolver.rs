//! The process's DNS cache, which serves stale answers while the name server is down, as in
//! [RFC 8767](https://www.rfc-editor.org/rfc/rfc8767).
//!
//! The system's resolver does the lookups, so that `/etc/hosts`, search domains and NSS apply as they do for any other
//! program. It reports no time to live, and a lookup cannot be cancelled. So an answer is fresh for 1 s, and each name
//! has one lookup at a time. A caller that has an earlier answer waits at most 100 ms for the new one. A prompt answer
//! that the name does not exist discards the earlier addresses.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroUsize;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use dns_lookup::LookupErrorKind::{NoData, NoName};
use dns_lookup::{AddrInfoHints, SockType, getaddrinfo};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};
use zklb_log::{info, warn};

use crate::address::{Address, Host};

const FRESH_FOR: Duration = Duration::from_secs(1);
/// How long after the start of a lookup its callers stop waiting, if there is an earlier answer to use.
const USE_STALE_AFTER: Duration = Duration::from_millis(100);
/// The shortest timeout that the system's resolver can be given. When the name server is silent, NSS goes on to its
/// next source, such as `myhostname` on RHEL, and reports that source's "no such name". So one that took this long is
/// no answer.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_NAMES: NonZeroUsize = NonZeroUsize::new(16 * 1024).unwrap();

pub(crate) static SYSTEM: LazyLock<Resolver> = LazyLock::new(|| Resolver::new(ask_the_system));

/// The addresses of `address`, in the order in which to try them.
pub async fn resolve(address: &Address) -> io::Result<Vec<SocketAddr>> {
    let mut found = match address.host().ip() {
        Some(ip) => vec![(ip, 0).into()],
        None => SYSTEM.resolve(address.host()).await.map_err(io::Error::other)?,
    };
    found.iter_mut().for_each(|found| found.set_port(address.port()));
    Ok(found)
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum LookupError {
    #[error("the name {0} does not resolve")]
    NoSuchName(Host),
    #[error("no name server answers for {0}")]
    Unanswered(Host),
}

/// The result of a lookup. It has socket addresses with port 0 and not IP addresses, since a link-local one needs its
/// scope.
type Answer = Result<Arc<[SocketAddr]>, LookupError>;
/// Starts a lookup, which goes on whether or not it is awaited.
type Ask = Box<dyn Fn(Host) -> BoxFuture<'static, Answer> + Send + Sync>;

fn ask_the_system(host: Host) -> BoxFuture<'static, Answer> {
    let unanswered = LookupError::Unanswered(host.clone());
    let hints = AddrInfoHints { socktype: SockType::Stream.into(), ..AddrInfoHints::default() };
    let lookup = spawn_blocking(move || {
        let began = std::time::Instant::now();
        match getaddrinfo(Some(host.as_str()), None, Some(hints)) {
            Ok(found) => Ok(found.flatten().map(|info| info.sockaddr).collect()),
            Err(error)
                if matches!(error.kind(), NoName | NoData)
                    && began.elapsed() < SHORTEST_TIMEOUT =>
            {
                Err(LookupError::NoSuchName(host))
            }
            Err(_) => Err(LookupError::Unanswered(host)),
        }
    });
    lookup.map(|outcome| outcome.unwrap_or(Err(unanswered))).boxed()
}

pub(crate) struct Resolver {
    ask: Ask,
    names: Mutex<LruCache<Host, Name>>,
}

#[derive(Clone)]
struct Name {
    lookup: Shared<BoxFuture<'static, Answer>>,
    asked_at: Instant,
    /// The addresses from before that lookup, unless a name server has since said that the name does not exist.
    last_good: Option<Arc<[SocketAddr]>>,
    /// Whether the previous lookup went unanswered, so that `last_good` is stale.
    is_stale: bool,
    preferred: Option<IpAddr>,
}

impl Resolver {
    fn new(ask: impl Fn(Host) -> BoxFuture<'static, Answer> + Send + Sync + 'static) -> Self {
        Self { ask: Box::new(ask), names: Mutex::new(LruCache::sparse(MAX_NAMES)) }
    }

    async fn resolve(&self, host: &Host) -> Result<Vec<SocketAddr>, LookupError> {
        let Name { lookup, asked_at, last_good, preferred, .. } = self.refresh(host);
        let answer = match last_good {
            None => lookup.await,
            Some(last_good) => match timeout_at(asked_at + USE_STALE_AFTER, lookup).await {
                Err(_) | Ok(Err(LookupError::Unanswered(_))) => Ok(last_good),
                Ok(answer) => answer,
            },
        };
        let mut found = answer?.to_vec();
        found.sort_by_key(|address| Some(address.ip()) != preferred);
        Ok(found)
    }

    /// Puts `ip` first from now on, since the addresses before it have failed.
    pub(crate) fn prefer(&self, host: &Host, ip: IpAddr) {
        if let Some(name) = self.names.lock().get_mut(host) {
            name.preferred = Some(ip);
        }
    }

    /// Returns the entry for `host`, after starting a new lookup if the last one has ended and is no longer fresh.
    fn refresh(&self, host: &Host) -> Name {
        let mut names = self.names.lock();
        let asked_at = Instant::now();
        let ask = || (self.ask)(host.clone()).shared();
        let name = names.get_or_insert_mut(host.clone(), || Name {
            lookup: ask(),
            asked_at,
            last_good: None,
            is_stale: false,
            preferred: None,
        });
        if asked_at >= name.asked_at + FRESH_FOR
            && let Some(answer) = name.lookup.clone().now_or_never()
        {
            name.record(host, answer);
            name.lookup = ask();
            name.asked_at = asked_at;
        }
        name.clone()
    }
}

impl Name {
    fn record(&mut self, host: &Host, answer: Answer) {
        let is_stale =
            matches!(answer, Err(LookupError::Unanswered(_))) && self.last_good.is_some();
        match (std::mem::replace(&mut self.is_stale, is_stale), is_stale) {
            (false, true) => warn!("no name server answers for {host}; using its last addresses"),
            (true, false) => info!("a name server answers for {host} again"),
            _ => {}
        }
        if !is_stale {
            self.last_good = answer.ok();
        }
    }
}

#[cfg(test)]
mod tests;
