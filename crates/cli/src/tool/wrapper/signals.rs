//! The signals that a wrapper passes on.

use std::{io, thread};

use rustix::process::Signal;
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use tokio::sync::mpsc;

use crate::process::signals::is_ignored;

const CAUGHT: [Signal; 8] = [
    Signal::TSTP,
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
    /// Whether it is from Ctrl-C or Ctrl-\, which the terminal sends to the whole process group.
    pub(super) from_terminal: bool,
}

pub(super) struct Signals {
    caught: mpsc::Receiver<Caught>,
    /// Whether a SIGINT has been caught.
    pub(super) interrupted: bool,
}

impl Signals {
    /// A signal that is ignored now, as under nohup(1), stays ignored for us and for the command.
    pub(super) fn catch() -> io::Result<Self> {
        let wanted = CAUGHT.into_iter().filter(|signal| !is_ignored(*signal)).map(Signal::as_raw);
        let mut origins = SignalsInfo::<WithOrigin>::new(wanted)?;
        let (sender, caught) = mpsc::channel(CAUGHT.len());
        thread::spawn(move || {
            for origin in &mut origins {
                let Some(number) = Signal::from_named_raw(origin.signal) else { continue };
                let from_terminal =
                    origin.process.is_none() && [Signal::INT, Signal::QUIT].contains(&number);
                let _ = sender.blocking_send(Caught { number, from_terminal });
            }
        });
        Ok(Self { caught, interrupted: false })
    }

    pub(super) async fn next(&mut self) -> Caught {
        let Some(signal) = self.caught.recv().await else { return std::future::pending().await };
        self.interrupted |= signal.number == Signal::INT;
        signal
    }

    /// Waits for a signal that should end us, and lets Ctrl-Z do what it usually does meanwhile.
    pub(super) async fn fatal(&mut self) -> Signal {
        loop {
            match self.next().await.number {
                Signal::TSTP => act_by_default(Signal::TSTP),
                other => return other,
            }
        }
    }
}

/// Does to this process what `signal` would have done, had we not caught it.
pub(super) fn act_by_default(signal: Signal) {
    let _ = signal_hook::low_level::emulate_default_handler(signal.as_raw());
}
