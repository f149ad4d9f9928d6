//! A machine that runs one process at a time, which can be killed, paused or starved of CPU.

use std::cell::Cell;
use std::future::pending;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio::runtime::UnhandledPanic;
use tokio::sync::mpsc;
use tokio::task::LocalSet;
use tokio::time::{sleep, timeout};

/// The time for which a starved process runs at a stretch.
const TIME_SLICE: Duration = Duration::from_millis(1);

#[derive(Clone)]
pub struct Host {
    pub ip: IpAddr,
    commands: mpsc::UnboundedSender<Command>,
    is_running: Rc<Cell<bool>>,
}

enum Command {
    Start(LocalBoxFuture<'static, ()>),
    Kill,
    Schedule(Schedule),
}

#[derive(Clone, Copy)]
enum Schedule {
    Always,
    Never,
    Every(Duration),
}

impl Host {
    /// Returns the host's handle, and what turmoil is to run on the host.
    pub(crate) fn new(ip: IpAddr) -> (Self, LocalBoxFuture<'static, turmoil::Result>) {
        let (commands, received) = mpsc::unbounded_channel();
        let is_running = Rc::<Cell<bool>>::default();
        (
            Self { ip, commands, is_running: is_running.clone() },
            supervise(received, is_running).boxed_local(),
        )
    }

    /// Starts a process in place of any other. It exits, with all its tasks, when `main` returns.
    pub fn start(&self, main: impl Future<Output = ()> + 'static) {
        self.is_running.set(true);
        self.command(Command::Start(main.boxed_local()));
    }

    /// Ends the process as SIGKILL would: its sockets close, and nothing more of it runs.
    pub fn kill(&self) {
        self.is_running.set(false);
        self.command(Command::Kill);
    }

    /// Pauses the process as SIGSTOP would: the clock goes on without it.
    pub fn pause(&self) {
        self.command(Command::Schedule(Schedule::Never));
    }

    /// Lets the process run for only a millisecond in each `period`, as on a machine that is overloaded.
    pub fn starve(&self, period: Duration) {
        self.command(Command::Schedule(Schedule::Every(period)));
    }

    /// Lets a paused or starved process run normally again.
    pub fn resume(&self) {
        self.command(Command::Schedule(Schedule::Always));
    }

    pub fn is_running(&self) -> bool {
        self.is_running.get()
    }

    fn command(&self, command: Command) {
        self.commands.send(command).unwrap_or_else(|_| panic!("{} is gone", self.ip));
    }
}

async fn supervise(
    mut commands: mpsc::UnboundedReceiver<Command>,
    is_running: Rc<Cell<bool>>,
) -> turmoil::Result {
    let mut process = None;
    let mut schedule = Schedule::Always;
    loop {
        tokio::select! {
            biased;
            // A process outlives the handles of its host.
            Some(command) = commands.recv() => match command {
                Command::Start(main) => (process, schedule) = (Some(with_its_tasks(main)), Schedule::Always),
                Command::Kill => process = None,
                Command::Schedule(new) => schedule = new,
            },
            () = run(process.as_mut(), schedule) => {
                process = None;
                is_running.set(false);
            }
        }
    }
}

/// One future for the whole process, so that not polling it stops every task, and dropping it ends them.
fn with_its_tasks(main: LocalBoxFuture<'static, ()>) -> LocalBoxFuture<'static, ()> {
    let mut tasks = LocalSet::new();
    tasks.unhandled_panic(UnhandledPanic::ShutdownRuntime);
    async move { tasks.run_until(main).await }.boxed_local()
}

async fn run(process: Option<&mut LocalBoxFuture<'static, ()>>, schedule: Schedule) {
    match (process, schedule) {
        (Some(process), Schedule::Always) => process.await,
        (Some(process), Schedule::Every(period)) => {
            while timeout(TIME_SLICE, &mut *process).await.is_err() {
                sleep(period).await;
            }
        }
        (None, _) | (_, Schedule::Never) => pending().await,
    }
}
