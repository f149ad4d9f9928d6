//! The names of roles, and matching each new role with the old one whose place it takes.

use std::fmt;

use serde::{Deserialize, Serialize};
use tracing::{Span, error_span};

/// The three kinds of sidecar. The names are part of the hand-over format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum RoleKind {
    Listener,
    Forwarder,
    Observer,
}

/// Identifies a role in logs and in a hand-over. It displays as, for example, `the listener on 127.0.0.1:7000 (redis)`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct RoleName {
    pub(super) kind: RoleKind,
    /// Empty for a fixed list of servers.
    pub(super) service: String,
    /// Where clients connect, as it was given: an address, a port, or an observed program.
    #[serde(rename = "entrance")]
    pub(super) listens_on: String,
    /// Empty for a listener.
    pub(super) program: String,
}

impl RoleName {
    /// The span that puts the role's name on each line that it logs, at any level.
    pub(super) fn span(&self) -> Span {
        let service = &self.service;
        match self.kind {
            RoleKind::Listener if service.is_empty() => {
                error_span!("listener", address = %self.listens_on)
            }
            RoleKind::Listener => error_span!("listener", %service),
            RoleKind::Forwarder => error_span!("forwarder", %service),
            RoleKind::Observer => error_span!("observer", %service),
        }
    }

    /// How much `other` differs: 0 for the same name, 1 for another port or program, and 2 for another service. `None`
    /// if it differs too much to take this role's place.
    fn distance(&self, other: &Self) -> Option<u8> {
        let same = [
            self.service == other.service,
            self.listens_on == other.listens_on,
            self.program == other.program,
        ];
        match same {
            _ if self.kind != other.kind => None,
            [true, true, true] => Some(0),
            // Two listeners with fixed lists would have nothing in common.
            [true, false, true] | [true, true, false] if !self.service.is_empty() => Some(1),
            [false, true, true] => Some(2),
            _ => None,
        }
    }
}

impl fmt::Display for RoleName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, service, listens_on, program } = self;
        match kind {
            RoleKind::Listener => write!(f, "the listener on {listens_on}")?,
            RoleKind::Forwarder => write!(f, "the forwarder on port {listens_on}")?,
            RoleKind::Observer => write!(f, "the observer of {program}")?,
        }
        if service.is_empty() { Ok(()) } else { write!(f, " ({service})") }
    }
}

/// For each `new` role, the index of the `old` one whose place it takes: one of the same name or, of those that are
/// then left, the nearest whose name differs in a single part.
pub(super) fn match_roles(old: &[&RoleName], new: &[&RoleName]) -> Vec<Option<usize>> {
    let mut pairs = vec![None; new.len()];
    for distance in 0..=2 {
        for (index, name) in new.iter().enumerate() {
            let fits = |candidate: &usize| {
                old[*candidate].distance(name) == Some(distance)
                    && !pairs.contains(&Some(*candidate))
            };
            pairs[index] = pairs[index].or_else(|| (0..old.len()).find(fits));
        }
    }
    pairs
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(old: &[&str], new: &[&str]) -> Vec<Option<usize>> {
        let name = |text: &&str| {
            let [kind, service, listens_on, program] =
                [0, 1, 2, 3].map(|i| text[i..=i].replace('-', ""));
            let kind = if kind == "L" { RoleKind::Listener } else { RoleKind::Forwarder };
            RoleName { kind, service, listens_on, program }
        };
        let [old, new] = [old, new].map(|names| Vec::from_iter(names.iter().map(name)));
        match_roles(&Vec::from_iter(&old), &Vec::from_iter(&new))
    }

    #[test]
    fn a_role_of_the_same_name_comes_before_one_that_is_like_it() {
        assert_eq!(pairs(&["La1-"], &["La2-", "La1-"]), [None, Some(0)]);
        assert_eq!(pairs(&["La1-", "Lb2-"], &["Lb3-", "Lc1-"]), [Some(1), Some(0)]);
    }

    #[test]
    fn a_service_keeps_its_streams_when_it_takes_the_port_of_another() {
        assert_eq!(pairs(&["La1-", "Lb2-"], &["Lb1-"]), [Some(1)]);
    }

    #[test]
    fn a_listener_with_a_fixed_list_is_known_by_its_address_alone() {
        assert_eq!(pairs(&["L-1-", "L-2-"], &["L-3-", "La2-"]), [None, Some(1)]);
    }

    #[test]
    fn another_kind_or_another_port_and_program_is_another_role() {
        assert_eq!(pairs(&["La1x", "Fa1x"], &["Fa2y", "Fa1y"]), [None, Some(1)]);
    }
}
