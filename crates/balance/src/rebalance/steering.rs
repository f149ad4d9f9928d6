//! The weight that a server asks of a least-connections balancer which sees only some of its connections.
//!
//! To such a balancer a weight is not a rate but a target: it keeps its own connections in the ratio of the weights.
//! So a weight that follows the gap to the fair share either leaves a gap or swings. This one follows an estimate of
//! the connections that the balancer does not see, and the gap only corrects that estimate.

use crate::rebalance::share::{Member, Sampled, level};

/// The fraction of a gap that one review corrects. A balancer takes a review or two to hear of a new weight, and the
/// same gap is seen again meanwhile.
const GAIN: f64 = 0.5;
/// An excess over this fraction of the share is corrected in full, because no later weight takes a connection back.
const LARGE_EXCESS: f64 = 0.25;
/// A gap needs no correction if one review sees it narrow by this fraction, and by half as much as the share has moved.
const CLOSING: f64 = 0.1;
/// A gap of up to this many connections is left alone.
const MIN_GAP: f64 = 2.0;
/// A gap of up to this fraction of the share is left alone.
const TOLERANCE: f64 = 0.01;
/// The fraction of the estimate that is forgotten at each review with traffic, so that the estimates of a fleet cannot
/// creep up together.
const DECAY: f64 = 0.01;

/// One server's estimate of its unseen connections, which it keeps from review to review.
#[derive(Clone, Copy, Debug, Default)]
pub struct Steering {
    /// How many more connections this server has than its peers, of those that the balancer does not see.
    pub unseen: f64,
    /// The server's fair share and its connections at the last review.
    last: Option<(f64, f64)>,
}

impl Steering {
    /// Continues from a predecessor's estimate.
    pub fn resume(unseen: f64) -> Self {
        Self { unseen, last: None }
    }

    /// Updates the estimate, and returns the weight to ask for, from 1 to 100 percent. Each peer comes with the number
    /// of servers that it represents.
    pub fn review(&mut self, own: Member, peers: &[Sampled]) -> u8 {
        let members = || peers.iter().copied().chain([(own, 1.0)]);
        let share = (level(members(), 0.0) * own.count.capacity()).min(own.cap.into());
        let connections = f64::from(own.count.connections);
        let gap = connections - share;
        let tolerance = MIN_GAP.max(TOLERANCE * share);
        // With no traffic a gap stays whatever the weight is, and so says nothing about it.
        if let Some((last_share, last_connections)) = self.last.replace((share, connections))
            && (share, connections) != (last_share, last_connections)
        {
            let narrowed = (last_connections - last_share).abs() - gap.abs();
            let is_closing =
                narrowed >= ((share - last_share).abs() / 2.0).max(CLOSING * gap.abs());
            self.unseen *= 1.0 - DECAY;
            // The balancer has not caused an excess that results from a fall in the share, as when a peer joins.
            let is_due_to_balancer =
                gap < 0.0 || connections > last_connections && share > last_share - tolerance;
            if gap.abs() > tolerance && is_due_to_balancer && !is_closing {
                self.unseen += if gap > LARGE_EXCESS * share { gap } else { GAIN * gap };
            }
        }
        self.unseen = self.unseen.max(0.0).min(connections);

        let heaviest = members().map(|(member, _)| member.count.weight.get()).fold(1, u32::max);
        let seen = 1.0 - self.unseen / share.max(1.0);
        (100.0 * seen * own.count.capacity() / f64::from(heaviest)).round().clamp(1.0, 100.0) as u8
    }
}

#[cfg(test)]
mod tests;
