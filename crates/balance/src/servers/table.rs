//! The candidates in order of address, laid out for a pick to scan. Every change goes through here, so
//! that no [`Summary`](crate::servers::candidate::Summary) is ever stale.

use crate::servers::candidate::Candidate;

pub(crate) type Entry<'a, K> = (&'a K, &'a Candidate);

#[derive(Debug)]
pub(crate) struct Table<K>(Vec<(K, Candidate)>);

impl<K> Table<K> {
    pub(crate) fn new() -> Self {
        Self(Vec::new())
    }

    pub(crate) fn entries(&self) -> impl ExactSizeIterator<Item = Entry<'_, K>> {
        self.0.iter().map(|(key, server)| (key, server))
    }

    pub(crate) fn update_all(&mut self, mut change: impl FnMut(&mut Candidate)) {
        self.0.iter_mut().for_each(|(_, server)| server.change(&mut change));
    }

    pub(crate) fn retain(&mut self, keep: impl Fn(&Candidate) -> bool) {
        self.0.retain(|(_, server)| keep(server));
    }
}

impl<K: Ord> Table<K> {
    pub(crate) fn get(&self, key: &K) -> Option<&Candidate> {
        self.find(key).ok().map(|index| &self.0[index].1)
    }

    pub(crate) fn update<T>(
        &mut self,
        key: &K,
        change: impl FnOnce(&mut Candidate) -> T,
    ) -> Option<T> {
        self.find(key).ok().map(|index| self.0[index].1.change(change))
    }

    pub(crate) fn upsert(
        &mut self,
        key: K,
        new: impl FnOnce(&K) -> Candidate,
        change: impl FnOnce(&mut Candidate),
    ) {
        let index = self.find(&key).unwrap_or_else(|index| {
            let server = new(&key);
            self.0.insert(index, (key, server));
            index
        });
        self.0[index].1.change(change);
    }

    fn find(&self, key: &K) -> Result<usize, usize> {
        self.0.binary_search_by(|(other, _)| other.cmp(key))
    }
}
