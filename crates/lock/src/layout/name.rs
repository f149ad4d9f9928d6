//! The names of contenders' nodes: ours, Curator's and kazoo's.

use uuid::Uuid;
use zklb_net::ParseError;
use zklb_net::sys::unique_id;
use zklb_zk::NodePath;

/// "zklb" in hexadecimal. The unique id in each of our node names begins with it, so that zklb's nodes can be told from
/// those of Curator and kazoo.
const SIGNATURE: u32 = 0x7a6b_6c62;

/// The folders of the waiters' queue and of the permits, below the path of a semaphore with Curator's naming.
pub(crate) const CURATOR_FOLDERS: [&str; 2] = ["locks", "leases"];

/// Whose node names to use. Curator and kazoo do not wait for each other, so no name suits both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Naming {
    /// Apache Curator's.
    #[default]
    Curator,
    /// Those of kazoo, the Python client.
    Kazoo,
}

/// What a node contends for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Mutex,
    Read,
    Write,
    Leadership,
    Permit,
}

/// A lock recipe of Curator or kazoo. Their contenders wait only for those of the same recipe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Recipe {
    CuratorMutex,
    CuratorReadWrite,
    CuratorLatch,
    Kazoo,
}

impl Recipe {
    /// The recipe's name in error messages.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::CuratorMutex => "Curator's mutex",
            Self::CuratorReadWrite => "Curator's read-write lock",
            Self::CuratorLatch => "Curator's leader latch",
            Self::Kazoo => "kazoo",
        }
    }
}

/// The text before the sequence number in a node's name, the recipe that it shows, and whether the node is a reader's.
const MARKERS: [(&str, Recipe, bool); 6] = [
    ("lock-", Recipe::CuratorMutex, false),
    ("__WRIT__", Recipe::CuratorReadWrite, false),
    ("__READ__", Recipe::CuratorReadWrite, true),
    ("latch-", Recipe::CuratorLatch, false),
    ("__lock__", Recipe::Kazoo, false),
    ("__rlock__", Recipe::Kazoo, true),
];

/// A random number that tells the nodes of one [`Locks`](crate::Locks) from the others of a shared session. In a name
/// it follows the signature.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Owner(u32);

impl Owner {
    pub(crate) fn new() -> Self {
        Self(unique_id().as_fields().0)
    }

    pub(crate) fn owns(self, name: &str) -> bool {
        let digits = name.trim_start_matches("_c_").replace('-', "");
        digits.starts_with(&format!("{SIGNATURE:x}{:08x}", self.0))
    }
}

/// Makes a node's name up to its sequence number. The name is unique, so that we can find our node again if the reply
/// to its creation is lost.
pub(crate) fn unique_prefix(naming: Naming, kind: Kind, owner: Owner) -> String {
    let unique = unique_id().as_u128() & u128::from(u64::MAX);
    let id = Uuid::from_u128(u128::from(SIGNATURE) << 96 | u128::from(owner.0) << 64 | unique);
    match (naming, kind) {
        (Naming::Curator, Kind::Mutex) => format!("_c_{id}-lock-"),
        (Naming::Curator, Kind::Read) => format!("_c_{id}-__READ__"),
        (Naming::Curator, Kind::Write) => format!("_c_{id}-__WRIT__"),
        (Naming::Curator, Kind::Leadership) => format!("_c_{id}-latch-"),
        (Naming::Curator, Kind::Permit) => format!("_c_{id}-lease-"),
        (Naming::Kazoo, Kind::Read) => format!("{}__rlock__", id.simple()),
        (Naming::Kazoo, Kind::Permit) => format!("{}-", id.simple()),
        (Naming::Kazoo, _) => format!("{}__lock__", id.simple()),
    }
}

/// A node in a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Contender<'a> {
    pub(crate) name: &'a str,
    pub(crate) recipe: Recipe,
    pub(crate) shares: bool,
    /// The node's place in the queue. ZooKeeper's counter stops working at 2^31 - 1, and from there on this is
    /// `u32::MAX`.
    pub(crate) sequence: u32,
}

impl<'a> Contender<'a> {
    /// `None` for a child that is no contender, such as the folder of another lock.
    pub(crate) fn parse(name: &'a str) -> Option<Self> {
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
        MARKERS.iter().find_map(|&(marker, recipe, shares)| {
            let before = if stem.ends_with(marker) { stem } else { stem.strip_suffix('-')? };
            let number =
                name.strip_prefix(before).filter(|n| before.ends_with(marker) && n.len() >= 10)?;
            let sequence: i32 = number.parse().ok()?;
            let sequence =
                if (0..i32::MAX).contains(&sequence) { sequence as u32 } else { u32::MAX };
            Some(Self { name, recipe, shares, sequence })
        })
    }

    pub(crate) fn is_zklb(&self) -> bool {
        is_zklb(self.name)
    }
}

pub(crate) fn is_zklb(name: &str) -> bool {
    name.trim_start_matches("_c_").starts_with(&format!("{SIGNATURE:x}"))
}

/// The contenders among `children`, in order of arrival.
pub(crate) fn contenders_in_order(children: &[String]) -> Vec<Contender<'_>> {
    let mut contenders = Vec::from_iter(children.iter().filter_map(|name| Contender::parse(name)));
    contenders.sort_by_key(|contender| contender.sequence);
    contenders
}

/// The folder in which waiters queue for the semaphore at `path`, with kazoo's naming. The permits are the children of
/// `path`.
pub(crate) fn kazoo_gate(path: &NodePath) -> Result<NodePath, ParseError> {
    format!("{path}-__lock__").parse()
}

pub(crate) fn is_kazoo_permit(name: &str) -> bool {
    name.get(..32).is_some_and(|id| Uuid::try_parse(id).is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sequence_numbers_are_read_in_every_form_that_zookeeper_writes() {
        for (name, sequence) in [
            ("_c_x-lock-0000000007", Some(7)),
            ("é__rlock__2147483646", Some(2_147_483_646)),
            ("_c_x-lock-2147483647", Some(u32::MAX)),
            ("_c_x-lock--2147483648", Some(u32::MAX)),
            ("x__lock__-000000001", Some(u32::MAX)),
            ("lock-7", None),
            ("orders-0000000007", None),
            ("锁", None),
            ("", None),
        ] {
            assert_eq!(
                Contender::parse(name).map(|contender| contender.sequence),
                sequence,
                "{name}"
            );
        }
    }

    #[test]
    fn our_names_have_the_peers_shapes() {
        let owner = Owner::new();
        let curator = unique_prefix(Naming::Curator, Kind::Mutex, owner);
        assert!(curator[3..39].parse::<Uuid>().is_ok() && &curator[39..] == "-lock-");
        let kazoo = unique_prefix(Naming::Kazoo, Kind::Mutex, owner);
        assert!(kazoo[..32].parse::<Uuid>().is_ok() && &kazoo[32..] == "__lock__");
        for prefix in [curator, kazoo] {
            assert!(Contender::parse(&format!("{prefix}0000000000")).unwrap().is_zklb());
            assert!(owner.owns(&prefix) && !Owner(!owner.0).owns(&prefix));
        }
    }
}
