//! The candidates, sorted by address in one vector for a pick to scan. Every change goes through this table, so no
//! [`Summary`](crate::servers::candidate::Summary) is ever stale.

use fastrand::Rng;

use crate::servers::candidate::Candidate;

pub(crate) type Entry<'a, K> = (&'a K, &'a Candidate);

#[derive(Debug)]
pub(crate) struct Table<K> {
    servers: Vec<(K, Candidate)>,
    /// The indices of the servers whose records were read last. It is empty unless the fleet is too large to read
    /// whole.
    sample: Vec<usize>,
    /// The index of the server that was last rotated into the sample.
    cursor: Option<usize>,
}

impl<K> Table<K> {
    pub(crate) fn new() -> Self {
        Self { servers: Vec::new(), sample: Vec::new(), cursor: None }
    }

    /// The servers of the sample, or all servers if there is no sample.
    pub(crate) fn sampled(&self) -> impl Iterator<Item = Entry<'_, K>> {
        let all = if self.sample.is_empty() { &self.servers[..] } else { &[] };
        let sample = self.sample.iter().map(|index| &self.servers[*index]);
        all.iter().chain(sample).map(|(key, server)| (key, server))
    }

    pub(crate) fn has_sample(&self) -> bool {
        !self.sample.is_empty()
    }

    /// Swaps the most loaded server of the sample for the next server of the fleet, so that a large wave is not
    /// piled onto the sample alone. It goes round robin from a random start, because random draws would miss a few
    /// servers even in a long wave.
    pub(crate) fn rotate_sample(&mut self, rng: &mut Rng) {
        let load = |index: &usize| self.servers[*index].1.load();
        let next = self.cursor.map(|last| last + 1).or_else(|| rng.choice(0..self.servers.len()));
        self.cursor = next.and_then(|next| next.checked_rem(self.servers.len()));
        if let Some(next) = self.cursor
            && !self.sample.contains(&next)
            && let Some(fullest) = self.sample.iter_mut().max_by(|a, b| load(a).total_cmp(&load(b)))
        {
            *fullest = next;
        }
    }

    pub(crate) fn entries(&self) -> impl ExactSizeIterator<Item = Entry<'_, K>> {
        self.servers.iter().map(|(key, server)| (key, server))
    }

    pub(crate) fn update_all(&mut self, mut change: impl FnMut(&mut Candidate)) {
        self.servers.iter_mut().for_each(|(_, server)| server.change(&mut change));
    }

    pub(crate) fn retain(&mut self, keep: impl Fn(&Candidate) -> bool) {
        let before = self.servers.len();
        self.servers.retain(|(_, server)| keep(server));
        if self.servers.len() < before {
            self.sample.clear();
        }
    }
}

impl<K: Ord> Table<K> {
    pub(crate) fn get(&self, key: &K) -> Option<&Candidate> {
        self.find(key).ok().map(|index| &self.servers[index].1)
    }

    pub(crate) fn update<T>(
        &mut self,
        key: &K,
        change: impl FnOnce(&mut Candidate) -> T,
    ) -> Option<T> {
        self.find(key).ok().map(|index| self.servers[index].1.change(change))
    }

    pub(crate) fn upsert(
        &mut self,
        key: K,
        new: impl FnOnce(&K) -> Candidate,
        change: impl FnOnce(&mut Candidate),
    ) {
        let index = self.find(&key).unwrap_or_else(|index| {
            let server = new(&key);
            self.servers.insert(index, (key, server));
            self.sample.clear();
            index
        });
        self.servers[index].1.change(change);
    }

    /// Makes `keys` the sample, until a server is added or dropped.
    pub(crate) fn set_sample(&mut self, keys: impl IntoIterator<Item = K>) {
        self.sample = keys.into_iter().filter_map(|key| self.find(&key).ok()).collect();
        self.sample.sort_unstable();
        self.sample.dedup();
    }

    fn find(&self, key: &K) -> Result<usize, usize> {
        self.servers.binary_search_by(|(other, _)| other.cmp(key))
    }
}
