//! A property test for whatever drives a follower: a conversation is played with its bytes split at every place, and
//! with the request to leave made at every moment.
//!
//! What arrives must be what was sent, plus our own goodbyes between messages. Only the last goodbye may keep anything
//! from arriving, and never the answer to a request that has arrived.

mod scripts;
mod transcript;

use std::time::Duration;

pub use zklb_protocols::{Peer, StreamProtocol};

use self::scripts::Script;
use self::transcript::Transcript;

/// Longer than a follower waits for a quiet moment, and than it waits between two GOAWAYs.
const PAUSE: Duration = Duration::from_millis(1100);

/// The code under test, between a client and a server. After each call it has done all that it can do.
pub trait Driver {
    /// `from` writes `bytes`.
    fn send(&mut self, from: Peer, bytes: &[u8]);

    /// Asks the client to leave, as an ordered drain does.
    fn drain(&mut self);

    /// Advances the driver's clock by `time`.
    fn wait(&mut self, time: Duration) -> impl Future<Output = ()>;

    /// All that `peer` has read, and whether its input has ended.
    fn received(&self, peer: Peer) -> (&[u8], bool);
}

/// Where a conversation is interrupted, in bytes from its start.
#[derive(Clone, Copy, Debug)]
struct Trial {
    drain_at: usize,
    /// Whether the request is overdue before any more bytes come.
    pauses_at_drain: bool,
    pause_at: usize,
    longest_write: usize,
}

/// Plays seeded conversations in `protocol`, each trial on a new driver.
pub async fn check_every_split<D: Driver>(protocol: StreamProtocol, new_driver: impl Fn() -> D) {
    for seed in 0..6 {
        let script = Script::new(protocol, seed);
        let length = script.messages.iter().map(|message| message.bytes.len()).sum::<usize>();
        for drain_at in 0..=length {
            let whole =
                Trial { drain_at, pauses_at_drain: true, pause_at: 0, longest_write: usize::MAX };
            let mut trials = vec![
                whole,
                Trial { pauses_at_drain: false, ..whole },
                Trial { longest_write: 1 + seed as usize % 3, ..whole },
            ];
            // Pairing every moment with every later split is quadratic, so only the first conversation has that.
            let later = (drain_at + 1..length).filter(|_| seed == 0);
            trials.extend(later.map(|pause_at| Trial { pause_at, ..whole }));
            for trial in trials {
                let outcome = play(&script, trial, new_driver()).await;
                outcome.unwrap_or_else(|fault| panic!("seed {seed}, {trial:?}: {fault}"));
            }
        }
    }
}

async fn play(script: &Script, trial: Trial, mut driver: impl Driver) -> Result<(), String> {
    let mut transcript = Transcript::new(script);
    let mut writer = Peer::Client;
    let mut unwritten = Vec::new();
    let mut position = 0;
    for (index, message) in script.messages.iter().enumerate() {
        if message.from != writer {
            write(&mut driver, writer, &mut unwritten);
            writer = message.from;
        }
        let is_sent = message.answers.is_none_or(|it| transcript.has_arrived(it, &driver));
        for (offset, byte) in message.bytes.iter().enumerate() {
            if position == trial.drain_at || position == trial.pause_at {
                write(&mut driver, writer, &mut unwritten);
                if position == trial.drain_at {
                    driver.drain();
                }
                if position != trial.drain_at || trial.pauses_at_drain {
                    driver.wait(PAUSE).await;
                }
            }
            position += 1;
            if is_sent {
                if offset + 1 == message.bytes.len() {
                    transcript.note_sent(index, &driver);
                }
                unwritten.push(*byte);
            }
            if unwritten.len() == trial.longest_write {
                write(&mut driver, writer, &mut unwritten);
            }
        }
    }
    write(&mut driver, writer, &mut unwritten);
    driver.drain();
    driver.wait(PAUSE).await;
    driver.wait(PAUSE).await;
    transcript.check(&driver)
}

fn write(driver: &mut impl Driver, from: Peer, unwritten: &mut Vec<u8>) {
    if !unwritten.is_empty() {
        driver.send(from, unwritten);
        unwritten.clear();
    }
}
