//! Takes one mutex again and again, and under it adds to a counter in ZooKeeper.

use std::time::Duration;

use tokio::time::sleep;
use zklb_lock::{Error, Guard, Locks};
use zklb_zk::{Error as ZkError, ZooKeeper};

use super::{Spec, end_of_input};
use crate::history::{Counter, Event, Landed, Recorder, now};

const LOCK: &str = "/lock";
pub(crate) const COUNTER: &str = "/counter";
/// The time between reading the counter and writing it, in which a pause would lose an update if there were no fence.
const WRITE_DELAY: Duration = Duration::from_millis(40);
const BETWEEN_CHECKS: Duration = Duration::from_millis(20);

pub(super) async fn run(spec: &Spec, history: &Recorder) -> anyhow::Result<()> {
    let locks = Locks::open(spec.zookeeper()?);
    let mutex = locks.mutex(LOCK)?;
    let contend = async {
        loop {
            let guard = match mutex.lock().await {
                Err(Error::Unreachable { .. }) => continue,
                guard => guard?,
            };
            // The checks go on while a partition holds the counting up.
            tokio::select! {
                outcome = count(locks.session(), &guard, history) => outcome?,
                Err(error) = keep_asking(&guard, history) => return Err(error),
            }
        }
    };
    tokio::select! {
        outcome = contend => outcome,
        () = end_of_input() => Ok(()),
    }
}

async fn keep_asking(guard: &Guard, history: &Recorder) -> anyhow::Result<()> {
    loop {
        let asked = now();
        if guard.is_held() {
            history.record(Event::Held { token: guard.token(), asked })?;
        }
        sleep(BETWEEN_CHECKS).await;
    }
}

/// Adds to the counter a few times. It never asks whether the lock is held, and so relies on the fence alone.
async fn count(zk: &ZooKeeper, guard: &Guard, history: &Recorder) -> anyhow::Result<()> {
    let token = guard.token();
    for _ in 0..fastrand::usize(1..20) {
        let began = now();
        let read: Counter = match zk.retry(|zk| async move { zk.get_data(COUNTER).await }).await {
            Err(ZkError::NoNode) => Counter::default(),
            found => serde_json::from_slice(&found?.0)?,
        };
        sleep(WRITE_DELAY).await;
        let next = serde_json::to_vec(&Counter { value: read.value + 1, token })?;
        let landed = match guard.write(COUNTER, &next).await {
            Ok(()) => Landed::Yes,
            Err(Error::Lost) => Landed::No,
            Err(Error::Unconfirmed) => Landed::Perhaps,
            Err(error) => return Err(error.into()),
        };
        history.record(Event::Wrote { token, began, read, landed })?;
        if landed != Landed::Yes {
            break;
        }
    }
    Ok(())
}
