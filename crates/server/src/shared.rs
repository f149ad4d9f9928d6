//! What all the connections and tasks of a server share.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use zklb_log::warn;
use zklb_registry::{Protocol, Registry};

use crate::builder::Builder;
use crate::meters::Meters;
use crate::orders::{Orders, Tuning};
use crate::roll::Roll;
use crate::tally::{Condition, Tally};
use crate::term::Term;
use crate::workload::Workload;

#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) settings: Builder,
    orders: watch::Sender<Orders>,
    /// The sessions that the limit on open files allows.
    room: u32,
    pub(crate) tally: Arc<Tally>,
    pub(crate) roll: Arc<Roll>,
    pub(crate) workload: Workload,
    /// Cancelled when it is time to say goodbye to the sessions that have not moved.
    pub(crate) stopping: CancellationToken,
    /// Set while an active/standby server leads.
    pub(crate) term: Mutex<Option<Term>>,
    pub(crate) registry: Option<Registry>,
    /// Set once the record has been in ZooKeeper.
    pub(crate) registered: AtomicBool,
    /// Set once the application has asked for a monitor.
    pub(crate) meters: OnceLock<Meters>,
}

impl Shared {
    pub(crate) fn new(settings: Builder, room: u32) -> Self {
        let (tuning, workload) = (settings.tuning, Workload::default());
        workload.limit(tuning.max_requests);
        let tally = Tally::new(cap(tuning, room), tuning.weight, settings.ha);
        if settings.protocol != Protocol::Framed {
            tally.find(Condition::Failing);
        }
        Self {
            orders: watch::Sender::new(Orders { tuning, drain: None, stop: false }),
            room,
            tally,
            roll: Arc::default(),
            workload,
            stopping: CancellationToken::new(),
            term: Mutex::default(),
            registry: settings.service.clone().map(Registry::open),
            registered: AtomicBool::new(false),
            meters: OnceLock::new(),
            settings,
        }
    }

    pub(crate) fn tuning(&self) -> Tuning {
        self.orders.borrow().tuning
    }

    pub(crate) fn orders(&self) -> watch::Receiver<Orders> {
        self.orders.subscribe()
    }

    /// Changes the orders, and with them whom the tally admits.
    pub(crate) fn steer(&self, change: impl FnOnce(&mut Orders)) {
        self.orders.send_if_modified(|orders| {
            let before = *orders;
            change(orders);
            if orders.tuning != before.tuning {
                self.tally.resize(cap(orders.tuning, self.room), orders.tuning.weight);
                self.workload.limit(orders.tuning.max_requests);
            }
            self.tally.drain(orders.is_draining());
            *orders != before
        });
    }
}

fn cap(tuning: Tuning, room: u32) -> u32 {
    let wanted = tuning.max_connections.map_or(room, u32::from);
    if wanted > room {
        warn!("the limit on open files allows {room} sessions, not {wanted}");
    }
    wanted.min(room)
}
