//! What a session's statements have shown of the state that no catalog lists.

use serde::{Deserialize, Serialize};

use super::message::{c_string, values};
use super::scanner::{Findings, MOST_NAMES, Scanner, add_name};
use crate::database::{Blob, Pin};

/// The reported parameters that decide what a literal in a statement means.
const READ_LITERALS: [&[u8]; 5] = [
    b"DateStyle",
    b"IntervalStyle",
    b"TimeZone",
    b"standard_conforming_strings",
    b"client_encoding",
];

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Hints {
    /// Set while a text is coming in several pieces.
    scanner: Option<Box<Scanner>>,
    /// The custom settings that the session may have set.
    pub(super) names: Vec<String>,
    /// The statements that take the name of a setting as a parameter, each with that parameter's number.
    name_parameters: Vec<(Blob, u16)>,
    /// Set for good once the session may have state that cannot be read.
    pin: Option<Pin>,
    pub(super) uses_sequence_value: bool,
    /// Whether the session may have a named prepared statement.
    pub(super) has_prepared: bool,
    /// Whether one of those may have been prepared when its literals meant something else.
    pub(super) has_outdated_literals: bool,
}

impl Hints {
    pub(super) fn pin(&self) -> Option<Pin> {
        self.pin.clone()
    }

    /// Whether the values of a Bind can matter.
    pub(super) fn reads_values(&self) -> bool {
        !self.name_parameters.is_empty()
    }

    /// Reads a piece of a Query or a Parse.
    /// After the last, it returns what the whole text shows.
    pub(super) fn read_statement(&mut self, piece: &[u8], is_last: bool) -> Option<Findings> {
        if is_last && self.scanner.is_none() {
            return Some(Scanner::scan(piece));
        }
        self.scanner.get_or_insert_default().read(piece, is_last);
        self.scanner.take_if(|_| is_last).map(|mut scanner| scanner.finish())
    }

    /// Takes in what has been `found` in a text. `name` is that of the statement, or `None` for a Query.
    pub(super) fn end_statement(&mut self, found: Findings, name: Option<&[u8]>) {
        self.uses_sequence_value |= found.uses_sequence_value;
        self.has_prepared |= found.prepares || name.is_some_and(|name| !name.is_empty());
        found.names.into_iter().for_each(|name| self.add_name(name));
        // A Parse that fails leaves an earlier statement of its name in place, so only the unnamed one is forgotten.
        if name.is_none_or(<[u8]>::is_empty) {
            self.name_parameters.retain(|(statement, _)| !statement.is_empty());
        }
        let mut is_computed = found.has_computed_name;
        for number in found.name_parameters {
            // The parameters of a PREPARE or of a function get their values in no Bind.
            match name.filter(|_| !found.prepares && self.name_parameters.len() < MOST_NAMES) {
                Some(name) if self.name_parameters.contains(&(name.into(), number)) => {}
                Some(name) => self.name_parameters.push((name.into(), number)),
                None => is_computed = true,
            }
        }
        let pin = found.lasting.map(Pin::Used).or(is_computed.then_some(Pin::ComputedSetting));
        self.pin = self.pin.take().or(pin);
    }

    /// Reads the start of a Bind's body.
    pub(super) fn read_bind(&mut self, body: &[u8]) {
        let Some((statement, rest)) = c_string(body).and_then(|(_, rest)| c_string(rest)) else {
            return;
        };
        let value = |number: u16| {
            let (formats, rest) = rest.split_first_chunk()?;
            let rest = rest.get(2 * usize::from(u16::from_be_bytes(*formats))..)?;
            values(rest).nth(usize::from(number).checked_sub(1)?)
        };
        let own = self.name_parameters.iter().filter(|(known, _)| **known == statement);
        for name in Vec::from_iter(own.map(|(_, number)| value(*number))) {
            match name.map(|name| String::from_utf8_lossy(name).to_ascii_lowercase()) {
                Some(name) if name != "seed" => self.add_name(name),
                _ => self.pin = Some(Pin::ComputedSetting),
            }
        }
    }

    pub(super) fn note_changed_parameter(&mut self, name: Option<&[u8]>) {
        self.has_outdated_literals |=
            self.has_prepared && name.is_some_and(|name| READ_LITERALS.contains(&name));
    }

    pub(super) fn add_name(&mut self, name: String) {
        if !add_name(&mut self.names, name) {
            self.pin = Some(Pin::TooLarge);
        }
    }
}
