//! A client with sessions that stay, and one after another that only visit.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Context;
use futures_util::future::try_join_all;
use tokio::time::sleep;
use zklb_client::{Client, ClientTls, Event as Happening, Events, Loss, Request, Session};

use super::{Part, curtain};
use crate::cast::HEARTBEAT;
use crate::history::{Event, Outcome, Recorder, RequestId, now};

const BETWEEN_VISITS: Duration = Duration::from_millis(500);

struct Actor<'a> {
    part: &'a Part,
    history: &'a Recorder,
    client: Client,
    over: AtomicBool,
}

pub(super) async fn run(part: &Part, history: &Recorder) -> anyhow::Result<()> {
    let tls = part.pki.as_ref().map(|pki| {
        let tls = ClientTls::builder(pki.join("ca.crt"));
        tls.identity(pki.join("client.crt"), pki.join("client.key")).load()
    });
    let client = Client::builder(part.service()?)
        .heartbeat(HEARTBEAT)
        .cache_file(part.folder.join(format!("{}.cache", part.member)))
        .tls(tls.transpose()?)
        .build();
    let actor = &Actor { part, history, client, over: false.into() };

    let come = |bursts, pause| async move {
        while !actor.is_over() {
            actor.session(bursts).await?;
            sleep(pause).await;
        }
        anyhow::Ok(())
    };
    let residents = (0..part.member.0.sessions()).map(|_| come(usize::MAX, Duration::ZERO));
    let end = async {
        curtain().await;
        actor.over.store(true, Ordering::Relaxed);
        Ok(())
    };
    tokio::try_join!(try_join_all(residents), come(1, BETWEEN_VISITS), end)?;
    actor.client.close().await;
    Ok(())
}

impl Actor<'_> {
    fn is_over(&self) -> bool {
        self.over.load(Ordering::Relaxed)
    }

    async fn session(&self, bursts: usize) -> anyhow::Result<()> {
        let (id, began) = (fastrand::u64(..1 << 48), now());
        let (session, events) = match self.client.connect_with_events().await {
            Ok(opened) => opened,
            Err(error) => return Ok(self.history.record(Event::Unopened(error.to_string()))?),
        };
        self.history.record(Event::Opened { session: id, waited: now() - began })?;
        tokio::try_join!(self.work(id, session, bursts), self.follow(id, events))?;
        Ok(())
    }

    /// Sends bursts of one to three pipelined requests.
    async fn work(&self, id: u64, session: Session, bursts: usize) -> anyhow::Result<()> {
        let mut numbers = 0..;
        for burst in (0..bursts).take_while(|_| !self.is_over()) {
            if burst > 0 {
                sleep(Duration::from_millis(fastrand::u64(100..400))).await;
            }
            let numbers = numbers.by_ref().take(fastrand::usize(1..=3));
            try_join_all(numbers.map(|number| self.call(&session, RequestId(id, number)))).await?;
        }
        session.close().await;
        Ok(())
    }

    async fn call(&self, session: &Session, request: RequestId) -> anyhow::Result<()> {
        let (payload, idempotent) = (serde_json::to_vec(&request)?, fastrand::bool());
        self.history.record(Event::Sent { request, idempotent })?;
        let make = if idempotent { Request::idempotent } else { Request::new };
        let outcome = match session.call(make(payload.clone())).await {
            Ok(reply) if reply == payload => Outcome::Answered,
            Ok(_) => Outcome::Garbled,
            Err(error) if error.may_have_run() => Outcome::MayHaveRun(error.to_string()),
            Err(error) => Outcome::DidNotRun(error.to_string()),
        };
        Ok(self.history.record(Event::Ended { request, outcome })?)
    }

    async fn follow(&self, session: u64, mut events: Events) -> anyhow::Result<()> {
        while let Some(happening) = events.recv().await {
            self.history.record(match happening {
                Happening::Moved { .. } | Happening::Lost { cause: Loss::Drained, .. } => {
                    Event::Moved { session }
                }
                Happening::Lost { server, cause, .. } => {
                    let known =
                        self.part.addresses.iter().find(|it| it.advertised == server.port());
                    let server = known.context("a server that nobody started")?.server;
                    Event::Lost { session, server, cause: cause.to_string() }
                }
                _ => continue,
            })?;
        }
        Ok(())
    }
}
