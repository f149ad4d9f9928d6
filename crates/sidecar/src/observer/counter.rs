//! One observer's count and traffic, out of the walks that it shares with the others.

use std::convert::Infallible;
use std::mem;
use std::net::SocketAddr;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;
use zklb_log::access::Volume;
use zklb_log::warn;
use zklb_server::extension::ExternalServer;

use super::socket_count::{Socket, SocketCount};
use super::traffic::{self, Sample};
use super::walk::Walk;
use crate::health::probe::Prober;

#[derive(Debug)]
pub(crate) struct Counter {
    program: SocketAddr,
    pub(crate) prober: Prober,
    readings: Mutex<Readings>,
    has_news: Notify,
}

#[derive(Debug)]
struct Readings {
    last: Option<SocketCount>,
    read_at: Instant,
    /// The bytes of each socket, when those were last asked for.
    sample: Option<Sample>,
    /// What the observer has yet to publish: a count with its revision, and traffic.
    new_count: Option<(SocketCount, u64)>,
    new_traffic: Option<Volume>,
}

impl Counter {
    pub(super) fn new(program: SocketAddr, prober: Prober) -> Self {
        let readings = Readings {
            last: None,
            read_at: Instant::now(),
            sample: None,
            new_count: None,
            new_traffic: None,
        };
        Self { program, prober, readings: readings.into(), has_news: Notify::new() }
    }

    pub(super) fn port(&self) -> u16 {
        self.program.port()
    }

    /// The local port of the latest health check's connection.
    pub(super) fn probe_port(&self) -> Option<u16> {
        *self.prober.traces().port.lock()
    }

    /// How long ago it has last had a reading.
    pub(super) fn age(&self) -> Duration {
        self.readings.lock().read_at.elapsed()
    }

    pub(super) fn has_been_read(&self) -> bool {
        self.readings.lock().last.is_some()
    }

    pub(super) async fn first_reading(&self) {
        while !self.has_been_read() {
            self.has_news.notified().await;
        }
    }

    /// `earlier_probe` is the [probe's port](Self::probe_port) from before the walk.
    pub(super) fn take_in(&self, walk: &Walk, earlier_probe: Option<u16>) {
        let mut sample = Sample::new();
        let mut count = SocketCount::of(
            walk.sockets.get(&self.port()).map_or(&[], Vec::as_slice),
            self.program.ip().to_canonical(),
            &[earlier_probe, self.probe_port()],
            |socket: &Socket| sample.extend(socket.volume),
        );
        let own_connections = self.prober.traces().own_connections.load(Ordering::Relaxed);
        count.connections = count.connections.saturating_sub(own_connections);

        let readings = &mut *self.readings.lock();
        readings.read_at = Instant::now();
        if readings.last.replace(count) != Some(count) {
            readings.new_count = Some((count, walk.revision));
            self.has_news.notify_one();
        }
        if walk.has_volumes {
            if let Some(earlier) = &readings.sample {
                *readings.new_traffic.get_or_insert_default() += traffic::between(earlier, &sample);
                self.has_news.notify_one();
            }
            readings.sample = Some(sample);
        }
    }

    /// Tells `server` what is new.
    pub(super) fn publish(&self, server: &ExternalServer) {
        let mut readings = self.readings.lock();
        let (count, traffic) = (readings.new_count.take(), readings.new_traffic.take());
        drop(readings);
        count.iter().for_each(|(count, revision)| server.counted(count.connections, *revision));
        traffic.into_iter().for_each(|traffic| server.measured(traffic));
    }

    pub(super) async fn keep_publishing(&self, server: &ExternalServer) -> Infallible {
        let mut was_listening = true;
        loop {
            self.publish(server);
            let is_listening = self.readings.lock().last.is_none_or(|count| count.is_listening);
            if mem::replace(&mut was_listening, is_listening) && !is_listening {
                warn!("nothing listens on port {} here, so there is nothing to count", self.port());
            }
            self.has_news.notified().await;
        }
    }
}
