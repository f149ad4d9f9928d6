//! Searching SQL for the statements and calls that leave state which no catalog lists.
//!
//! The search ignores quoting, so that it also sees into `DO` blocks, function bodies and the strings of dynamic SQL.
//! It can therefore find too much, which costs a needless question or at worst a pin. It must never find too little.

use std::mem;

use serde::{Deserialize, Serialize};

use crate::database::Blob;

/// How far past a keyword the search looks. A longer call of `set_config` is taken to last beyond its transaction.
const LOOKAHEAD: usize = 1024;
/// A long text is searched in windows of about this size.
const WINDOW: usize = 16 * 1024;
/// The most names and parameters that are taken from one text.
pub(super) const MOST_NAMES: usize = 256;

/// What one text shows.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Findings {
    /// The custom settings that it may set.
    pub(super) names: Vec<String>,
    /// The numbers of its parameters whose values are names of settings.
    pub(super) name_parameters: Vec<u16>,
    /// Whether it may set a setting whose name does not show.
    pub(super) has_computed_name: bool,
    /// A function or a command in it whose effect lasts, and cannot be read back.
    pub(super) lasting: Option<String>,
    /// Whether it reads or sets the current value of a sequence.
    pub(super) uses_sequence_value: bool,
    /// Whether it has the word PREPARE.
    pub(super) prepares: bool,
}

/// The search of one text, which may come in pieces.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Scanner {
    findings: Findings,
    /// The end of the text so far, which has yet to be searched.
    unread: Blob,
    /// Whether the current statement has a word after which SET names a column or an attribute.
    is_in_update: bool,
    /// Whether a string ends in SET, or in SET and part of a name.
    has_open_set: bool,
    has_execute: bool,
}

impl Scanner {
    pub(super) fn scan(text: &[u8]) -> Findings {
        let mut scanner = Self::default();
        scanner.read(text, true);
        scanner.finish()
    }

    pub(super) fn read(&mut self, piece: &[u8], is_last: bool) {
        if is_last && self.unread.is_empty() {
            self.search(piece, piece.len());
            return;
        }
        let mut text = mem::take(&mut self.unread);
        text.extend_from_slice(piece);
        let searched = match text.len() {
            length if is_last => self.search(&text, length),
            length @ WINDOW.. => self.search(&text, length - LOOKAHEAD),
            _ => 0,
        };
        text.drain(..searched);
        self.unread = text;
    }

    pub(super) fn finish(&mut self) -> Findings {
        let Self { mut findings, has_open_set, has_execute, .. } = mem::take(self);
        findings.has_computed_name |= has_open_set && has_execute;
        findings
    }

    /// Looks at each word that begins before `end`, and returns where it has stopped.
    fn search(&mut self, text: &[u8], end: usize) -> usize {
        let mut at = 0;
        while at < end {
            let length = text[at..].iter().take_while(|byte| is_in_word(**byte)).count();
            if length == 0 {
                self.is_in_update &= text[at] != b';';
                at += 1;
                continue;
            }
            let (word, rest) = text[at..].split_at(length);
            // In a string with escapes, a keyword may follow `\n` or `\t` directly.
            let is_escaped = at > 0 && text[at - 1] == b'\\';
            for word in [word].into_iter().chain(is_escaped.then(|| &word[1..])) {
                self.read_word(word, &rest[..rest.len().min(LOOKAHEAD)]);
            }
            at += length;
        }
        at
    }

    fn read_word(&mut self, word: &[u8], rest: &[u8]) {
        let mut buffer = [0; 40];
        let Some(lowercase) = buffer.get_mut(..word.len()) else { return };
        lowercase.iter_mut().zip(word).for_each(|(to, from)| *to = from.to_ascii_lowercase());
        match &*lowercase {
            b"set" | b"reset" => self.read_set(Text(rest)),
            b"set_config" => self.read_set_config(Text(rest)),
            b"update" | b"alter" => self.is_in_update = true,
            b"execute" => self.has_execute = true,
            b"prepare" => self.findings.prepares = true,
            b"currval" | b"lastval" | b"setval" => self.findings.uses_sequence_value = true,
            b"setseed"
            | b"dblink_connect"
            | b"dblink_connect_u"
            | b"pg_backup_start"
            | b"pg_start_backup"
            | b"pg_replication_origin_session_setup"
                if Text(rest).opens_call() =>
            {
                self.findings.lasting = Some(String::from_utf8_lossy(lowercase).into());
            }
            b"load" if Text(rest).opens_library_name() => {
                self.findings.lasting = Some("LOAD".into())
            }
            _ => {}
        }
    }

    /// Reads what follows SET or RESET.
    fn read_set(&mut self, mut text: Text<'_>) {
        let mut name = text.dotted_name();
        if matches!(name.as_str(), "session" | "local") {
            name = text.dotted_name();
        }
        let is_cut_short = name.is_empty() || name.ends_with('.');
        match text.0 {
            // Dynamic SQL goes on with a value that is joined to the string or put into it.
            [b'\'' | b'%' | b'$', ..]
                if !self.is_in_update && (is_cut_short || name.contains('.')) =>
            {
                self.has_open_set = true;
            }
            [b'&', b'"', ..] => self.findings.has_computed_name = true,
            _ if name == "seed" && !self.is_in_update => {
                self.findings.lasting = Some("SET seed".into())
            }
            _ => self.add_name(name),
        }
    }

    fn read_set_config(&mut self, mut text: Text<'_>) {
        if !text.opens_call() {
            return;
        }
        let lasts = !text.clone().ends_call_with_true();
        match text.first_argument() {
            Some(Argument::Name(name)) if name == "seed" => {
                self.findings.lasting = Some("SET seed".into())
            }
            Some(Argument::Name(name)) => self.add_name(name),
            Some(Argument::Parameter(number))
                if self.findings.name_parameters.len() < MOST_NAMES =>
            {
                self.findings.name_parameters.push(number);
            }
            _ => self.findings.has_computed_name |= lasts,
        }
    }

    fn add_name(&mut self, name: String) {
        self.findings.has_computed_name |= !add_name(&mut self.findings.names, name);
    }
}

/// Adds `name` if it could be that of a custom setting. Returns false if there is no room for it.
pub(super) fn add_name(names: &mut Vec<String>, name: String) -> bool {
    let is_custom =
        name.contains('.') && name.bytes().all(|it| is_in_word(it) || b".$".contains(&it));
    if !is_custom || names.contains(&name) {
        return true;
    }
    // A name that is not ASCII would have to be sent in the client's encoding.
    let has_room = names.len() < MOST_NAMES && name.len() <= 255 && name.is_ascii();
    if has_room {
        names.push(name);
    }
    has_room
}

pub(super) fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || byte >= 0x80
}

/// The first argument of `set_config`.
enum Argument {
    Name(String),
    Parameter(u16),
}

/// The text after a keyword.
#[derive(Clone)]
pub(super) struct Text<'a>(pub(super) &'a [u8]);

impl<'a> Text<'a> {
    fn take_while(&mut self, is_wanted: impl Fn(u8) -> bool) -> &'a [u8] {
        let length = self.0.iter().take_while(|byte| is_wanted(**byte)).count();
        let (taken, rest) = self.0.split_at(length);
        self.0 = rest;
        taken
    }

    fn take(&mut self, prefix: &[u8]) -> bool {
        self.0.strip_prefix(prefix).inspect(|rest| self.0 = rest).is_some()
    }

    /// Skips white space and comments.
    pub(super) fn skip_space(&mut self) {
        let mut depth = 0_usize;
        while !self.0.is_empty() {
            if self.take(b"/*") {
                depth += 1;
            } else if depth > 0 && self.take(b"*/") {
                depth -= 1;
            } else if depth > 0 || self.0[0].is_ascii_whitespace() {
                self.0 = &self.0[1..];
            } else if self.take(b"--") {
                self.take_while(|byte| !matches!(byte, b'\n' | b'\r'));
            } else {
                return;
            }
        }
    }

    /// Reads identifiers that are joined by dots, each with or without quotes. Settings' names ignore case.
    fn dotted_name(&mut self) -> String {
        let mut name = Vec::new();
        loop {
            self.skip_space();
            let is_quoted = self.take(b"\"");
            let may_have_dollar = is_quoted || self.0.first().is_some_and(|it| is_in_word(*it));
            name.extend(self.take_while(|byte| {
                is_in_word(byte) || byte == b'$' && may_have_dollar || byte == b'.' && is_quoted
            }));
            self.take(if is_quoted { b"\"" } else { b"" });
            let mut ahead = self.clone();
            ahead.skip_space();
            if !ahead.take(b".") {
                return String::from_utf8_lossy(&name).to_ascii_lowercase();
            }
            name.push(b'.');
            *self = ahead;
        }
    }

    /// Moves past the parenthesis after a function's name, if there is one.
    fn opens_call(&mut self) -> bool {
        self.take(b"\"");
        self.skip_space();
        self.take(b"(")
    }

    /// Whether a quoted name follows after a space, as opposed to the quote that ends a string.
    fn opens_library_name(&mut self) -> bool {
        self.skip_space();
        let is_in_name = |byte| is_in_word(byte) || b"$/.-".contains(&byte);
        !self.take_while(|byte| byte == b'\'').is_empty()
            && !self.take_while(is_in_name).is_empty()
            && self.take(b"'")
    }

    /// `None` unless the whole argument is one string or one parameter.
    fn first_argument(&mut self) -> Option<Argument> {
        self.skip_space();
        let argument = if self.take(b"$") {
            let digits = self.take_while(|byte| byte.is_ascii_digit());
            Argument::Parameter(str::from_utf8(digits).ok()?.parse().ok()?)
        } else {
            let quotes = self.take_while(|byte| byte == b'\'');
            let name = self.take_while(|byte| is_in_word(byte) || b".$".contains(&byte));
            if quotes.is_empty() || !self.take(quotes) {
                return None;
            }
            Argument::Name(String::from_utf8_lossy(name).to_ascii_lowercase())
        };
        self.skip_space();
        if self.take(b"::") {
            self.dotted_name();
            self.skip_space();
        }
        self.take(b",").then_some(argument)
    }

    /// Whether the last argument of the call that has been opened is `true`.
    fn ends_call_with_true(mut self) -> bool {
        let mut depth = 0_usize;
        let mut is_quoted = false;
        while let Some((byte, rest)) = self.0.split_first() {
            self.0 = rest;
            match byte {
                b'\'' => is_quoted = !is_quoted,
                // These could hide a quote or a parenthesis.
                b'\\' | b'"' => return false,
                _ if is_quoted => {}
                b'(' => depth += 1,
                b')' if depth == 0 => return false,
                b')' => depth -= 1,
                b',' if depth == 0 => {
                    let mut ahead = self.clone();
                    let is_true = ahead.dotted_name() == "true";
                    ahead.skip_space();
                    if is_true && ahead.take(b")") {
                        return true;
                    }
                }
                _ => {}
            }
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scan(text: &str) -> Findings {
        Scanner::scan(text.as_bytes())
    }

    #[test]
    fn the_name_of_a_custom_setting_is_found_however_it_is_written() {
        for text in [
            "SET app.tenant = 1",
            "set session App . /* a /* b */ */ \"Tenant\" to 1",
            "SET LOCAL \"app.tenant\" = 1",
            "reset app.tenant",
            "select pg_catalog.set_config ( 'app.tenant'::text, $1, false)",
            "do $$ begin execute 'select set_config(''app.tenant'', ''1'', false)'; end $$",
            "do $$ begin execute format('SET app.tenant = %L', 1); end $$",
            "do E'begin\\nset app.tenant = 1; end'",
        ] {
            assert_eq!(
                scan(text),
                Findings { names: vec!["app.tenant".into()], ..<_>::default() },
                "{text}"
            );
        }
        assert_eq!(scan("select set_config($2, $1, false)").name_parameters, [2]);
    }

    #[test]
    fn a_name_that_is_computed_is_noticed_unless_its_value_ends_with_the_transaction() {
        for text in [
            "select set_config('app.' || key, value, false) from settings",
            "select set_config(key, concat('a', true), false) from settings",
            "do $$ begin execute 'SET ' || name || ' = 1'; end $$",
            "do $$ begin sql := format('SET app.%s = 1', name); execute sql; end $$",
            "do $$ begin execute 'SET app.tenant_' || n || ' = 1'; end $$",
        ] {
            assert!(scan(text).has_computed_name, "{text}");
        }
        assert_eq!(scan("select set_config(key, f(a, ')'), true) from t"), Findings::default());
    }

    #[test]
    fn ordinary_statements_show_nothing() {
        for text in [
            "UPDATE t SET seed = 1, load = 'high' WHERE a = 'set '",
            "insert into words values ('set'), ('load', 'setseed'), ('set_config')",
            "do $$ begin execute 'UPDATE ' || t || ' SET ' || c || ' = 1'; end $$",
            "SET search_path = app",
        ] {
            assert_eq!(scan(text), Findings::default(), "{text}");
        }
    }

    #[test]
    fn a_long_text_shows_the_same_wherever_it_is_cut() {
        for padding in (WINDOW - LOOKAHEAD - 20..WINDOW + 20).step_by(7) {
            let text =
                format!("{} select set_config('a.b', '', false), setseed(0)", " ".repeat(padding));
            let mut scanner = Scanner::default();
            text.as_bytes().chunks(1024).for_each(|piece| scanner.read(piece, false));
            scanner.read(&[], true);
            assert_eq!(scanner.finish(), scan(&text));
        }
    }
}
