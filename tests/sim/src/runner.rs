//! A client process that holds sessions under load, as `client-runner` does.

use std::cell::RefCell;
use std::ops::Deref;
use std::rc::Rc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval, sleep};
use tokio_util::sync::CancellationToken;
use zklb_client::{Address, Builder, Client, Event, Loss, Request, Session};

use crate::cluster::Cluster;
use crate::host::Host;
use crate::wait::{eventually, eventually_eq};

pub struct Runner {
    host: Host,
    sessions: usize,
    seen: Rc<RefCell<Seen>>,
    stop: CancellationToken,
}

#[derive(Debug, Default)]
struct Seen {
    opened: usize,
    moves: usize,
    failovers: Vec<(Loss, Address)>,
    answered: usize,
    errors: Vec<String>,
}

impl Runner {
    /// Each session sends `rate` requests a second, which are not safe to send twice.
    pub fn start(cluster: &Cluster, settings: Builder, sessions: usize, rate: u32) -> Self {
        Self::sending(cluster, settings, sessions, rate, Request::new("ping"))
    }

    /// Like [`Self::start`], but each session sends `request`.
    pub fn sending(
        cluster: &Cluster,
        settings: Builder,
        sessions: usize,
        rate: u32,
        request: Request,
    ) -> Self {
        let runner = Self {
            host: cluster.host("client"),
            sessions,
            seen: Rc::default(),
            stop: CancellationToken::new(),
        };
        let seen = runner.seen.clone();
        let stop = runner.stop.clone();
        runner.host.start(async move {
            let client = settings.build();
            let mut tasks = JoinSet::new();
            for _ in 0..sessions {
                tasks.spawn_local(hold(
                    client.clone(),
                    (rate, request.clone()),
                    seen.clone(),
                    stop.clone(),
                ));
            }
            tasks.join_all().await;
        });
        runner
    }

    pub async fn landed(&self) {
        eventually_eq("the sessions", self.sessions, || self.seen.borrow().opened).await;
    }

    pub fn moves(&self) -> usize {
        self.seen.borrow().moves
    }

    /// The cause of each failover, and the server that the session went to.
    pub fn failovers(&self) -> Vec<(Loss, Address)> {
        self.seen.borrow().failovers.clone()
    }

    pub async fn fails_over(&self, count: u32) {
        eventually_eq("the failovers", count as usize, || self.seen.borrow().failovers.len()).await;
    }

    /// Stops the client, and checks that it sent requests and that all of them were answered.
    pub async fn finish_unharmed(&self) {
        self.stop.cancel();
        eventually("the runner to exit", || !self.is_running()).await;
        let seen = self.seen.borrow();
        assert!(seen.errors.is_empty() && seen.answered > 0, "{seen:?}");
    }
}

impl Deref for Runner {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

async fn hold(
    client: Client,
    (rate, request): (u32, Request),
    seen: Rc<RefCell<Seen>>,
    stop: CancellationToken,
) {
    let (session, mut events) = loop {
        if let Ok(opened) = client.connect_with_events().await {
            break opened;
        }
    };
    seen.borrow_mut().opened += 1;
    let follow = async {
        while let Some(event) = events.recv().await {
            match event {
                Event::Moved { .. } => seen.borrow_mut().moves += 1,
                Event::Resumed { cause, to, .. } => seen.borrow_mut().failovers.push((cause, to)),
                _ => {}
            }
        }
    };
    let work = async {
        if rate > 0 {
            send(&session, Duration::from_secs(1) / rate, &request, &seen, &stop).await;
        }
        stop.cancelled().await;
        session.close().await;
    };
    tokio::join!(follow, work);
}

async fn send(
    session: &Session,
    period: Duration,
    request: &Request,
    seen: &RefCell<Seen>,
    stop: &CancellationToken,
) {
    sleep(period.mul_f64(fastrand::f64())).await;
    let mut ticks = interval(period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    while stop.run_until_cancelled(ticks.tick()).await.is_some() {
        match session.call(request.clone()).await {
            Ok(_) => seen.borrow_mut().answered += 1,
            Err(error) => seen.borrow_mut().errors.push(error.to_string()),
        }
    }
}
