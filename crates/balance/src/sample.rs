//! Bounds what a large fleet costs ZooKeeper: each reader takes a sample of the records, and each server writes less
//! often.
//!
//! Most of a sample is drawn at random, and so represents the fleet. But the few servers that matter most, those
//! with room, would seldom be in it. So a quarter of each sample is reserved for **watched** servers: those that are
//! new, or were the least loaded when last seen.

use std::time::Duration;

use fastrand::Rng;

/// The most records that a client reads for its picks.
pub(crate) const PICK_SAMPLE: usize = 128;
/// The most records that a server reads for a review.
const REVIEW_SAMPLE: usize = 32;
/// After a join or a leave, about this many servers read the new list in each round of reviews.
const LISTINGS_PER_ROUND: usize = 1000;

/// The pause between two writes of one server's count, in a fleet of `servers`. It holds the whole fleet to 200
/// writes a second, up to 500 servers. It grows no further, because an older count is of little use.
pub fn write_gap(servers: usize) -> Duration {
    Duration::from_millis(5 * servers.clamp(10, 500) as u64)
}

/// Draws samples of the servers, which have the names `K`.
#[derive(Debug)]
pub struct Sampler<K> {
    size: usize,
    /// All the servers, sorted.
    servers: Vec<K>,
    /// The servers that are in every sample, until others are seen to be less loaded.
    watched: Vec<K>,
}

impl<K: Ord + Clone> Sampler<K> {
    /// A sampler of the size that a client's picks use.
    pub fn for_picks() -> Self {
        Self { size: PICK_SAMPLE, servers: Vec::new(), watched: Vec::new() }
    }

    /// A sampler of the size that a server's reviews use.
    pub fn for_reviews() -> Self {
        Self { size: REVIEW_SAMPLE, ..Self::for_picks() }
    }

    /// Whether a sample is the whole fleet.
    pub fn is_whole(&self) -> bool {
        self.servers.len() <= self.size
    }

    /// All the servers, sorted.
    pub fn servers(&self) -> &[K] {
        &self.servers
    }

    /// Whether a server whose list is out of date should read it at this review, or go on with the old one.
    pub fn is_turn_to_list(&self, rng: &mut Rng) -> bool {
        rng.usize(..self.servers.len().max(1)) < LISTINGS_PER_ROUND
    }

    /// Replaces the list of all servers. New servers become watched.
    pub fn list(&mut self, mut servers: Vec<K>, rng: &mut Rng) {
        servers.sort_unstable();
        let new = servers.iter().filter(|server| self.servers.binary_search(server).is_err());
        let mut watched = rng.choose_multiple(new.cloned(), self.size / 4);
        watched.extend(self.watched.drain(..).filter(|it| servers.binary_search(it).is_ok()));
        watched.truncate(self.size / 4);
        self.servers = servers;
        self.watched = watched;
    }

    /// Draws the next sample, with no server twice. Each server comes with the number of servers that it represents.
    pub fn draw(&self, rng: &mut Rng) -> Vec<(K, f64)> {
        if self.is_whole() {
            return self.servers.iter().map(|server| (server.clone(), 1.0)).collect();
        }
        // Names are random, so a run of consecutive names is a random sample.
        let (before, after) = self.servers.split_at(rng.usize(..self.servers.len()));
        let others = after.iter().chain(before).filter(|server| !self.watched.contains(server));
        let drawn = self.size - self.watched.len();
        let share = (self.servers.len() - self.watched.len()) as f64 / drawn as f64;
        let watched = self.watched.iter().map(|server| (server.clone(), 1.0));
        watched.chain(others.take(drawn).map(|server| (server.clone(), share))).collect()
    }

    /// Chooses the watched servers from the `loads` of the last sample. Pass only servers that can take sessions.
    pub fn seen(&mut self, loads: impl IntoIterator<Item = (K, f64)>) {
        let mut loads = Vec::from_iter(loads);
        loads.sort_by(|a, b| a.1.total_cmp(&b.1));
        // A few places go to the least loaded of the unwatched. Otherwise servers that stay empty, because no client
        // can use them, would hold every place.
        let is_new = |(server, _): &mut (K, f64)| !self.watched.contains(server);
        let new = Vec::from_iter(loads.extract_if(.., is_new).take(self.size / 16));
        let watched = new.into_iter().chain(loads).take(self.size / 4);
        self.watched = watched.map(|(server, _)| server).collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(sampler: &mut Sampler<u32>, load: impl Fn(u32) -> f64, rng: &mut Rng) -> Vec<u32> {
        let sample = sampler.draw(rng);
        let stands_for: f64 = sample.iter().map(|(_, share)| share).sum();
        assert_eq!(stands_for.round() as usize, sampler.servers().len());
        sampler.seen(sample.iter().map(|(server, _)| (*server, load(*server))));
        let mut servers = Vec::from_iter(sample.into_iter().map(|(server, _)| server));
        servers.sort_unstable();
        servers.dedup();
        servers
    }

    #[test]
    fn a_small_fleet_is_read_whole() {
        let mut sampler = Sampler::for_reviews();
        let mut rng = Rng::with_seed(1);
        sampler.list((0..32).collect(), &mut rng);
        assert_eq!(read(&mut sampler, |_| 0.0, &mut rng), Vec::from_iter(0..32));
    }

    #[test]
    fn servers_that_stay_empty_do_not_keep_the_next_lowest_from_a_second_reading() {
        let mut sampler = Sampler::for_reviews();
        let mut rng = Rng::with_seed(1);
        sampler.list((0..200).collect(), &mut rng);
        let load = |server| match server {
            _ if server % 20 == 0 => 0.0,
            7 => 500.0,
            _ => 1000.0,
        };
        let samples =
            Vec::from_iter((0..200).map(|_| read(&mut sampler, load, &mut rng).contains(&7)));
        let drawn = samples[100..].windows(3).filter(|it| !it[0] && it[1]);
        let again = Vec::from_iter(drawn.map(|it| it[2]));
        assert!(again.len() > 5 && again.iter().all(|is_read| *is_read), "{again:?}");
    }

    #[test]
    fn a_newcomer_is_in_every_sample_until_it_has_caught_up() {
        let mut sampler = Sampler::for_reviews();
        let mut rng = Rng::with_seed(1);
        sampler.list((0..10_000).collect(), &mut rng);
        sampler.list((0..=10_000).collect(), &mut rng);
        for (load, is_kept) in [(0.0, true), (500.0, true), (1001.0, false)] {
            let load = |server| if server == 10_000 { load } else { 1000.0 };
            assert!(read(&mut sampler, load, &mut rng).contains(&10_000));
            let next = read(&mut sampler, load, &mut rng);
            assert_eq!((next.len(), next.contains(&10_000)), (32, is_kept));
        }
    }
}
