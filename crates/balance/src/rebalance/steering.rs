//! The weight that a server asks of a least-connections balancer which sees only some of its connections.
//!
//! To such a balancer a weight is not a rate but a target: it keeps its own connections in the ratio of the weights.
//! So a weight that follows the gap to the fair share either leaves a gap or swings. This one follows an estimate of
//! the connections that the balancer does not see, and the gap only corrects that estimate.

use crate::rebalance::share::{Member, Sampled, level};

/// The part of a gap that one review corrects. A balancer takes a review or two to hear of a new weight, and the
/// same gap is seen again meanwhile.
const GAIN: f64 = 0.5;
/// An excess over this part of the share is corrected whole, because no weight takes a connection back.
const GROSS: f64 = 0.25;
/// A gap that narrows by this part in one review, and by half as much as the share moves, needs no correction.
const CLOSING: f64 = 0.1;
/// A gap of this many connections, or of this part of the share, is left alone.
const TOLERANCE: (f64, f64) = (2.0, 0.01);
/// The part of the estimate that is forgotten at each review with traffic, so that those of a fleet cannot creep up
/// together.
const DECAY: f64 = 0.01;

/// One server's estimate, from review to review.
#[derive(Clone, Copy, Debug, Default)]
pub struct Steering {
    /// How many more connections than its peers it has that the balancer does not see.
    pub unseen: f64,
    /// Its fair share and its connections at the last review.
    last: Option<(f64, f64)>,
}

impl Steering {
    /// One that goes on from a predecessor's estimate.
    pub fn resume(unseen: f64) -> Self {
        Self { unseen, last: None }
    }

    /// The weight to ask for, from 1 to 100 percent. Each peer comes with the number of servers that it stands for.
    pub fn review(&mut self, own: Member, peers: &[Sampled]) -> u8 {
        let members = || peers.iter().copied().chain([(own, 1.0)]);
        let share = (level(members(), 0.0) * own.count.capacity()).min(own.cap.into());
        let connections = f64::from(own.count.connections);
        let gap = connections - share;
        let tolerance = TOLERANCE.0.max(TOLERANCE.1 * share);
        // With no traffic a gap stays whatever the weight is, and so says nothing about it.
        if let Some((last_share, last_connections)) = self.last.replace((share, connections))
            && (share, connections) != (last_share, last_connections)
        {
            let narrowed = (last_connections - last_share).abs() - gap.abs();
            let is_closing =
                narrowed >= ((share - last_share).abs() / 2.0).max(CLOSING * gap.abs());
            self.unseen *= 1.0 - DECAY;
            // An excess that comes of a fall in the share, as when a peer joins, is not the balancer's doing.
            let is_steered =
                gap < 0.0 || connections > last_connections && share > last_share - tolerance;
            if gap.abs() > tolerance && is_steered && !is_closing {
                self.unseen += if gap > GROSS * share { gap } else { GAIN * gap };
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
