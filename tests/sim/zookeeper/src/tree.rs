//! The znodes. No I/O.

use std::collections::BTreeMap;

use crate::protocol::{Operation, Watch};
use crate::types::{CreateMode, CreateSequence, Error, EventType, Stat};

pub(crate) type Events = Vec<(EventType, String)>;

#[derive(Clone, Default)]
pub(crate) struct Node {
    pub(crate) data: Vec<u8>,
    pub(crate) stat: Stat,
    /// How many children it has ever had, which numbers the next sequential one.
    births: i64,
}

#[derive(Clone)]
pub(crate) struct Tree {
    pub(crate) nodes: BTreeMap<String, Node>,
    /// The latest transaction.
    pub(crate) zxid: i64,
}

impl Default for Tree {
    fn default() -> Self {
        Self { nodes: [("/".into(), Node::default())].into(), zxid: 0 }
    }
}

impl Tree {
    pub(crate) fn get(&self, path: &str) -> Result<&Node, Error> {
        self.nodes.get(path).ok_or(Error::NoNode)
    }

    pub(crate) fn children(&self, path: &str) -> Result<Vec<String>, Error> {
        self.get(path)?;
        let below = self.nodes.keys().filter(|other| *other != "/").map(|other| split(other));
        Ok(below.filter(|(parent, _)| *parent == path).map(|(_, name)| name.into()).collect())
    }

    /// Applies all of `operations` for `session`, or none.
    pub(crate) fn transact(
        &mut self,
        operations: Vec<Operation>,
        session: i64,
    ) -> Result<((Stat, CreateSequence), Events), (usize, Error)> {
        self.zxid += 1;
        let mut draft = self.clone();
        let mut events = Events::new();
        let mut made = Default::default();
        for (index, operation) in operations.into_iter().enumerate() {
            made = draft.apply(operation, session, &mut events).map_err(|error| (index, error))?;
        }
        *self = draft;
        Ok((made, events))
    }

    pub(crate) fn owned_by(&self, session: i64) -> impl Iterator<Item = String> {
        let owned = self.nodes.iter().filter(move |(_, node)| node.stat.ephemeral_owner == session);
        owned.map(|(path, _)| path.clone())
    }

    /// The event that `watch` has missed since the transaction `seen`, if any.
    pub(crate) fn missed(&self, watch: &Watch, seen: i64) -> Option<(EventType, String)> {
        let (Watch::Creation(path) | Watch::Data(path) | Watch::Children(path)) = watch;
        let event = match (watch, self.nodes.get(path)) {
            (Watch::Creation(_), node) => node.map(|_| EventType::NodeCreated),
            (_, None) => Some(EventType::NodeDeleted),
            (Watch::Data(_), Some(node)) => {
                (node.stat.mzxid > seen).then_some(EventType::NodeDataChanged)
            }
            (Watch::Children(_), Some(node)) => {
                (node.stat.pzxid > seen).then_some(EventType::NodeChildrenChanged)
            }
        };
        event.map(|event| (event, path.clone()))
    }

    fn apply(
        &mut self,
        operation: Operation,
        session: i64,
        events: &mut Events,
    ) -> Result<(Stat, CreateSequence), Error> {
        let zxid = self.zxid;
        let mtime = turmoil::since_epoch().unwrap_or_default().as_millis() as i64;
        let stat = match operation {
            Operation::Create { mut path, data, mode } => {
                let parent = self.get(split(&path).0)?;
                let sequence = parent.births;
                if mode == CreateMode::EphemeralSequential {
                    path += &format!("{sequence:010}");
                }
                if self.nodes.contains_key(&path) {
                    return Err(Error::NodeExists);
                } else if parent.stat.ephemeral_owner != 0 {
                    return Err(Error::NoChildrenForEphemerals);
                }
                let is_ephemeral =
                    matches!(mode, CreateMode::Ephemeral | CreateMode::EphemeralSequential);
                let ephemeral_owner = if is_ephemeral { session } else { 0 };
                let stat = Stat {
                    czxid: zxid,
                    mzxid: zxid,
                    pzxid: zxid,
                    ctime: mtime,
                    mtime,
                    version: 0,
                    ephemeral_owner,
                    num_children: 0,
                };
                self.nodes.insert(path.clone(), Node { data, stat, births: 0 });
                self.tell_parent(EventType::NodeCreated, path, events).births += 1;
                return Ok((stat, CreateSequence(sequence)));
            }
            Operation::Set { path, data, version } => {
                let node = self.at_version(&path, version)?;
                node.data = data;
                node.stat =
                    Stat { mzxid: zxid, mtime, version: node.stat.version + 1, ..node.stat };
                events.push((EventType::NodeDataChanged, path));
                node.stat
            }
            Operation::Delete { path, version } => {
                let stat = self.at_version(&path, version)?.stat;
                if !self.children(&path)?.is_empty() {
                    return Err(Error::NotEmpty);
                }
                self.nodes.remove(&path);
                self.tell_parent(EventType::NodeDeleted, path, events);
                stat
            }
            Operation::Check { path, version } => self.at_version(&path, version)?.stat,
        };
        Ok((stat, CreateSequence::default()))
    }

    fn at_version(&mut self, path: &str, version: Option<i32>) -> Result<&mut Node, Error> {
        let node = self.nodes.get_mut(path).ok_or(Error::NoNode)?;
        if version.is_some_and(|version| version != node.stat.version) {
            Err(Error::BadVersion)
        } else {
            Ok(node)
        }
    }

    /// Records that the znode at `path` has come or gone, and returns its parent.
    fn tell_parent(&mut self, event: EventType, path: String, events: &mut Events) -> &mut Node {
        let parent = split(&path).0.to_owned();
        let change = if event == EventType::NodeCreated { 1 } else { -1 };
        events.extend([(event, path), (EventType::NodeChildrenChanged, parent.clone())]);
        let parent = self.nodes.get_mut(&parent).unwrap();
        parent.stat.pzxid = self.zxid;
        parent.stat.num_children += change;
        parent
    }
}

fn split(path: &str) -> (&str, &str) {
    let (parent, name) = path.rsplit_once('/').unwrap();
    (if parent.is_empty() { "/" } else { parent }, name)
}
