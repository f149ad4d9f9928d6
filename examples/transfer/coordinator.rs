//! The elected process that takes each transfer through its phases, and finishes those of its predecessors.

use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::future::try_join_all;
use tokio::time::sleep;
use zklb_client::{Client, Config, Session};
use zklb_election::{Election, Leadership, Locks};

use crate::Flags;
use crate::bank::{Bank, Call, Phase, State};
use crate::faults::{CoordinatorFaults, Step};
use crate::journal::{self, Decision, Journal, Transfer};

/// How many transfers are under way at once.
const CONCURRENCY: usize = 16;
const RETRY_PAUSE: Duration = Duration::from_millis(50);

struct Coordinator {
    leadership: Leadership,
    journal: Journal,
    /// The sessions with bank A and bank B, in that order.
    sessions: Vec<Session>,
    faults: CoordinatorFaults,
}

/// Waits to be elected, and leads until there is no work left or it is deposed.
pub async fn campaign(flags: &Flags, zk: Config) -> anyhow::Result<()> {
    let election =
        Election::new(&Locks::open(zk.clone()), &format!("{}/coordinator", flags.home()?))?;
    let leadership = election.campaign("").await?;
    let connect = async |bank| {
        let client =
            Client::builder(flags.service(&zk, bank)?).timeout(Duration::from_secs(2)).build();
        client.connect().await.with_context(|| format!("cannot reach {}", bank.name()))
    };
    let coordinator = Coordinator {
        journal: Journal {
            database: journal::open(&flags.data)?,
            term: leadership.term().try_into()?,
        },
        sessions: try_join_all(Bank::BOTH.map(connect)).await?,
        faults: CoordinatorFaults::next(&flags.data)?,
        leadership,
    };
    coordinator.lead().await?;
    Ok(coordinator.leadership.resign().await?)
}

impl Coordinator {
    async fn lead(&self) -> anyhow::Result<()> {
        let Some(undone) = self.journal.take_over().await? else { return Ok(()) };
        println!(
            "the coordinator of term {} inherits {} transfers",
            self.journal.term,
            undone.len()
        );
        try_join_all(
            undone.into_iter().map(|(transfer, decision)| self.carry_out(transfer, decision)),
        )
        .await?;

        // Transfers that are under way go on when the leadership is lost, as they would after a pause. The journal's
        // fencing stops them.
        let work = async |_| {
            while self.leadership.is_leader()
                && let Some(transfer) = self.journal.begin().await?
            {
                self.run(transfer).await?;
            }
            anyhow::Ok(())
        };
        try_join_all((0..CONCURRENCY).map(work)).await.map(drop)
    }

    async fn run(&self, transfer: Transfer) -> anyhow::Result<()> {
        self.reach(Step::Begun).await;
        let mut decision = Decision::Confirm;
        for bank in Bank::BOTH {
            // A missing answer counts as a refusal. The cancel undoes the try if that has run, and blocks it if it has
            // not.
            if self.call(bank, Phase::Try, transfer).await != Some(State::Promised) {
                decision = Decision::Cancel;
                break;
            }
            self.reach(Step::Tried(bank)).await;
        }
        match self.journal.decide(transfer, decision).await? {
            Some(()) => self.carry_out(transfer, decision).await?,
            None => println!(
                "the journal refuses term {}'s decision on transfer {}",
                self.journal.term, transfer.id
            ),
        }
        Ok(())
    }

    /// A decision is final, so it is repeated until both banks have it, by this leader or by the next.
    async fn carry_out(&self, transfer: Transfer, decision: Decision) -> anyhow::Result<()> {
        self.reach(Step::Decided(decision)).await;
        let phase = if decision == Decision::Confirm { Phase::Confirm } else { Phase::Cancel };
        for bank in Bank::BOTH {
            let Some(state) = self.call(bank, phase, transfer).await else { return Ok(()) };
            ensure!(
                (state == State::Confirmed) == (phase == Phase::Confirm),
                "{phase:?} gave {state:?}"
            );
            self.reach(Step::Told(bank, decision)).await;
        }
        self.journal.finish(transfer, decision).await.map(drop)
    }

    /// Repeats a call until the bank answers, or this process is no longer the leader. A try is not repeated.
    async fn call(&self, bank: Bank, phase: Phase, transfer: Transfer) -> Option<State> {
        let change = if bank == Bank::A { transfer.amount } else { -transfer.amount };
        let call = Call {
            phase,
            transfer: transfer.id,
            account: transfer.accounts[bank as usize],
            change,
        };
        loop {
            match self.sessions[bank as usize].invoke(&call).await {
                Ok(state) => return Some(state),
                Err(error) => {
                    eprintln!("{phase:?} of transfer {} at {}: {error}", transfer.id, bank.name())
                }
            }
            if phase == Phase::Try || !self.leadership.is_leader() {
                return None;
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn reach(&self, step: Step) {
        self.faults.reach(step, &self.journal.database).await;
    }
}
