//! The znodes. No I/O.

use std::collections::BTreeMap;

use zklb_zk::{CreateMode, Error, Event, MultiError, Stat};

use super::protocol::Write;

pub(super) type Events = Vec<(Event, String)>;

#[derive(Clone, Default)]
pub(super) struct Node {
    pub(super) data: Vec<u8>,
    pub(super) stat: Stat,
    /// How many children it has ever had, which numbers the next sequential one.
    children_created: i64,
}

#[derive(Clone)]
pub(super) struct Tree {
    pub(super) nodes: BTreeMap<String, Node>,
    /// The latest transaction.
    zxid: i64,
}

impl Default for Tree {
    fn default() -> Self {
        Self { nodes: [("/".into(), Node::default())].into(), zxid: 0 }
    }
}

impl Tree {
    pub(super) fn get(&self, path: &str) -> Result<&Node, Error> {
        self.nodes.get(path).ok_or(Error::NoNode)
    }

    pub(super) fn children(&self, path: &str) -> Result<Vec<String>, Error> {
        self.get(path)?;
        let below = self.nodes.keys().filter(|other| *other != "/").map(|other| split(other));
        Ok(below.filter(|(parent, _)| *parent == path).map(|(_, name)| name.into()).collect())
    }

    /// Applies all of `operations` for `session`, or none.
    pub(super) fn transact(
        &mut self,
        operations: Vec<Write>,
        session: i64,
    ) -> Result<((Stat, i64), Events), MultiError> {
        self.zxid += 1;
        let mut draft = self.clone();
        let mut events = Events::new();
        let mut made = Default::default();
        for (index, operation) in operations.into_iter().enumerate() {
            made = draft
                .apply(operation, session, &mut events)
                .map_err(|cause| MultiError { index: Some(index), cause })?;
        }
        *self = draft;
        Ok((made, events))
    }

    pub(super) fn owned_by(&self, session: i64) -> impl Iterator<Item = String> {
        let owned = self.nodes.iter().filter(move |(_, node)| node.stat.ephemeral_owner == session);
        owned.map(|(path, _)| path.clone())
    }

    fn apply(
        &mut self,
        operation: Write,
        session: i64,
        events: &mut Events,
    ) -> Result<(Stat, i64), Error> {
        let zxid = self.zxid;
        let mtime = turmoil::since_epoch().unwrap_or_default().as_millis() as i64;
        let stat = match operation {
            Write::Create { mut path, data, mode } => {
                let parent = self.get(split(&path).0)?;
                let sequence = parent.children_created;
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
                self.nodes.insert(path.clone(), Node { data, stat, children_created: 0 });
                self.update_parent(Event::Created, path, events).children_created += 1;
                return Ok((stat, sequence));
            }
            Write::Set { path, data, version } => {
                let node = self.at_version(&path, version)?;
                node.data = data;
                node.stat =
                    Stat { mzxid: zxid, mtime, version: node.stat.version + 1, ..node.stat };
                events.push((Event::DataChanged, path));
                node.stat
            }
            Write::Delete { path, version } => {
                let stat = self.at_version(&path, version)?.stat;
                if !self.children(&path)?.is_empty() {
                    return Err(Error::NotEmpty);
                }
                self.nodes.remove(&path);
                self.update_parent(Event::Deleted, path, events);
                stat
            }
            Write::Check { path } => self.get(&path)?.stat,
        };
        Ok((stat, 0))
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
    fn update_parent(&mut self, event: Event, path: String, events: &mut Events) -> &mut Node {
        let parent = split(&path).0.to_owned();
        let change = if event == Event::Created { 1 } else { -1 };
        events.extend([(event, path), (Event::ChildrenChanged, parent.clone())]);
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
