//! The signals that a wrapper passes on.

use std::{io, thread};

use rustix::process::Signal;
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use tokio::sync::mpsc;

use crate::signals::is_ignored;

const PASSED_ON: [Signal; 7] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
    Signal::ALARM,
];

pub(super) struct Caught {
    pub(super) number: Signal,
    /// Ctrl-C or Ctrl-\, which go to the whole process group.
    pub(super) from_terminal: bool,
}

pub(super) struct Signals(mpsc::Receiver<Caught>);

impl Signals {
    /// A signal that is ignored now, as under nohup(1), stays ignored for us and for the command.
    pub(super) fn catch() -> io::Result<Self> {
        let wanted =
            PASSED_ON.into_iter().filter(|signal| !is_ignored(*signal)).map(Signal::as_raw);
        let mut origins = SignalsInfo::<WithOrigin>::new(wanted)?;
        let (sender, signals) = mpsc::channel(PASSED_ON.len());
        thread::spawn(move || {
            for origin in &mut origins {
                let Some(number) = Signal::from_named_raw(origin.signal) else { continue };
                let from_terminal =
                    origin.process.is_none() && [Signal::INT, Signal::QUIT].contains(&number);
                let _ = sender.blocking_send(Caught { number, from_terminal });
            }
        });
        Ok(Self(signals))
    }

    pub(super) async fn next(&mut self) -> Caught {
        match self.0.recv().await {
            Some(signal) => signal,
            None => std::future::pending().await,
        }
    }
}
