//! Deciding from the names in a queue who holds the lock and who waits for whom. There is no I/O here.

use crate::error::Error;
use crate::layout::name::{Contender, Recipe};

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Position<'a> {
    /// No node ahead excludes ours, so we hold the lock.
    Front,
    /// We wait for this node, the nearest one ahead that excludes ours. No other needs to be watched.
    Behind(Contender<'a>),
    /// Our node is no longer there.
    Missing,
}

/// Where the node called `ours` stands among the `children` of `path`.
pub(crate) fn position_of<'a>(
    path: &str,
    children: &'a [String],
    ours: &str,
) -> Result<Position<'a>, Error> {
    let contenders = || children.iter().filter_map(|name| Contender::parse(name));
    let Some(us) = contenders().find(|contender| contender.name == ours) else {
        return Ok(Position::Missing);
    };
    if us.sequence == u32::MAX {
        return Err(Error::SequenceExhausted { path: path.into() });
    }
    if let Some(foreign) = contenders().find(|other| !keeps_order_with(other, &us)) {
        return Err(other_naming(path, foreign.name, foreign.recipe, us.recipe));
    }
    let ahead = contenders().filter(|other| blocks(other, &us));
    Ok(ahead.max_by_key(|other| other.sequence).map_or(Position::Front, Position::Behind))
}

/// Finds a contender among the `children` of `path` that does not wait for the node `ours`, and returns the error for
/// it. zklb's own contenders do not count, since they notice the conflict themselves and leave.
pub(crate) fn conflict(path: &str, children: &[String], ours: &str) -> Option<Error> {
    let us = Contender::parse(ours)?;
    let mut contenders = children.iter().filter_map(|name| Contender::parse(name));
    let foreign = contenders.find(|other| !other.is_zklb() && !keeps_order_with(other, &us))?;
    Some(other_naming(path, foreign.name, foreign.recipe, us.recipe))
}

/// Whether `contender` waits for nobody in `queue`. Each recipe at a path has a front of its own.
pub(crate) fn is_at_front(contender: &Contender<'_>, queue: &[Contender<'_>]) -> bool {
    !queue.iter().any(|other| blocks(other, contender) && keeps_order_with(other, contender))
}

fn blocks(other: &Contender<'_>, us: &Contender<'_>) -> bool {
    other.sequence < us.sequence && !(other.shares && us.shares)
}

/// Whether the two wait for each other. zklb's contenders of one naming do so across its recipes, so that a mutex
/// excludes readers.
fn keeps_order_with(other: &Contender<'_>, us: &Contender<'_>) -> bool {
    let same_naming = (other.recipe == Recipe::Kazoo) == (us.recipe == Recipe::Kazoo);
    other.recipe == us.recipe || same_naming && other.is_zklb()
}

fn other_naming(path: &str, node: &str, theirs: Recipe, ours: Recipe) -> Error {
    let advice = match (theirs, ours) {
        (Recipe::Kazoo, _) => "use kazoo's naming, or another path",
        (_, Recipe::Kazoo) => "use Curator's naming, or another path",
        _ => "use that recipe, or another path",
    };
    Error::OtherNaming { path: path.into(), node: node.into(), theirs: theirs.name(), advice }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each node in a queue with these prefixes, the index of the node that it waits for. The folder is listed in
    /// reverse.
    fn waits_for(prefixes: &[&str]) -> Vec<Result<Option<usize>, Error>> {
        let names: Vec<_> =
            prefixes.iter().zip(0..).map(|(prefix, n)| format!("{prefix}{n:010}")).collect();
        let children: Vec<_> = names.iter().rev().cloned().chain(["nested".into()]).collect();
        let position = |found| match found {
            Position::Behind(ahead) => names.iter().position(|name| name == ahead.name),
            Position::Front => None,
            Position::Missing => panic!("missing"),
        };
        names.iter().map(|name| position_of("/p", &children, name).map(position)).collect()
    }

    #[test]
    fn readers_share_and_everyone_waits_for_the_nearest_that_they_cannot_share_with() {
        let queue =
            ["b-__READ__", "a-__READ__", "z-__WRIT__", "c-__READ__", "d-__READ__", "e-__WRIT__"];
        assert_eq!(waits_for(&queue), [None, None, Some(1), Some(2), Some(2), Some(4)].map(Ok));
    }

    #[test]
    fn our_mutex_and_our_readers_exclude_each_other() {
        let queue = ["_c_7a6b6c62-__READ__", "_c_7a6b6c62-lock-", "_c_7a6b6c62-__READ__"];
        assert_eq!(waits_for(&queue), [None, Some(0), Some(1)].map(Ok));
    }

    #[test]
    fn a_contender_that_would_not_wait_is_an_error_wherever_it_stands() {
        for foreign in ["ab__lock__", "7a6b6c62__lock__", "_c_ab-__WRIT__", "_c_ab-latch-"] {
            for (queue, us) in
                [([foreign, "_c_7a6b6c62-lock-"], 1), (["_c_7a6b6c62-lock-", foreign], 0)]
            {
                assert!(
                    matches!(waits_for(&queue)[us], Err(Error::OtherNaming { .. })),
                    "{queue:?}"
                );
            }
        }
    }

    #[test]
    fn a_wrapped_sequence_number_fails_its_owner_and_overtakes_nobody() {
        let children = ["a-lock-2147483646", "b-lock--2147483648"].map(String::from);
        assert_eq!(position_of("/p", &children, &children[0]), Ok(Position::Front));
        assert!(matches!(
            position_of("/p", &children, &children[1]),
            Err(Error::SequenceExhausted { .. })
        ));
    }
}
