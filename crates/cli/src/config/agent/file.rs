//! Parses the agent's TOML file into tables of keys and values, each with its line from the parser's spans.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

const MAX_SIZE: u64 = 4 << 20;

#[derive(Debug)]
pub(super) struct File {
    pub(super) path: PathBuf,
    /// The entries above the first table.
    pub(super) top: Vec<Entry>,
    /// In the file's order.
    pub(super) tables: Vec<Table>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum TableKind {
    Listener,
    Server,
}

#[derive(Debug)]
pub(super) struct Table {
    pub(super) kind: TableKind,
    pub(super) line: usize,
    pub(super) entries: Vec<Entry>,
}

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub(super) key: String,
    /// The text for the setting's parser, which is the same as would follow the flag.
    pub(super) value: String,
    pub(super) is_list: bool,
    /// Whether this is a switch whose value means "false". It is set when the key is checked.
    pub(super) is_switched_off: bool,
    pub(super) line: usize,
}

impl File {
    pub(super) fn read(path: &Path) -> anyhow::Result<Self> {
        let mut bytes = Vec::new();
        let shown = path.display();
        let read =
            fs::File::open(path).and_then(|file| file.take(MAX_SIZE + 1).read_to_end(&mut bytes));
        ensure!(
            read.with_context(|| format!("cannot read {shown}"))? as u64 <= MAX_SIZE,
            "{shown} is over 4 MiB"
        );
        let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
        Self::parse(
            path,
            &text.with_context(|| format!("{shown} is not UTF-8 text; save it as that"))?,
        )
    }

    pub(super) fn parse(path: &Path, text: &str) -> anyhow::Result<Self> {
        let mut file = Self { path: path.into(), top: Vec::new(), tables: Vec::new() };
        let line_ends = Vec::from_iter(text.match_indices('\n').map(|(offset, _)| offset));
        let line = |offset| 1 + line_ends.partition_point(|end| *end < offset);
        let document = DeTable::parse(text).map_err(|error| {
            let line = line(error.span().map_or(0, |it| it.start));
            let hint = text.lines().nth(line - 1).and_then(hint).unwrap_or_default();
            file.error(line, format_args!("{}{hint}", error.message()))
        })?;
        let entry = |file: &Self, key: &Spanned<_>, value: &Spanned<DeValue<'_>>| {
            let line = line(key.span().start);
            let key = format!("{}", key.get_ref());
            let problem = match value.get_ref().is_table() {
                true => "is a table within a table; a role is [[listener]] or [[server]] alone",
                false => "takes a string, a number or true",
            };
            let is_list = value.get_ref().is_array();
            let value = as_text(value.get_ref());
            let value = value.ok_or_else(|| file.error(line, format!("{key:?} {problem}")))?;
            anyhow::Ok(Entry { key, value, is_list, is_switched_off: false, line })
        };
        for (key, value) in document.get_ref() {
            let items =
                value.get_ref().as_array().map_or(std::slice::from_ref(value), |items| items);
            let tables =
                items.iter().filter_map(|it| Some((it.span().start, it.get_ref().as_table()?)));
            let tables = Vec::from_iter(tables);
            if tables.is_empty() || tables.len() < items.len() {
                file.top.push(entry(&file, key, value)?);
                continue;
            }
            for (start, table) in tables {
                let entries = table.iter().map(|(key, value)| entry(&file, key, value));
                let mut entries = entries.collect::<anyhow::Result<Vec<_>>>()?;
                entries.sort_by_key(|entry| entry.line);
                let kind = table_kind(key.get_ref())
                    .map_err(|problem| file.error(line(start), problem))?;
                file.tables.push(Table { kind, line: line(start), entries });
            }
        }
        file.top.sort_by_key(|entry| entry.line);
        file.tables.sort_by_key(|table| table.line);
        Ok(file)
    }

    pub(super) fn error(&self, line: usize, problem: impl std::fmt::Display) -> anyhow::Error {
        anyhow!("{}:{line}: {problem}", self.path.display())
    }
}

fn table_kind(name: &str) -> Result<TableKind, String> {
    match name {
        "listener" => Ok(TableKind::Listener),
        "server" => Ok(TableKind::Server),
        _ => {
            let likely = nearest(name, ["listener", "server"].into_iter());
            Err(format!("unknown table {name:?}; the nearest is [[{likely}]]"))
        }
    }
}

/// The one of the `known` names that is most like the mistyped one.
pub(super) fn nearest<'a>(mistyped: &str, known: impl Iterator<Item = &'a str>) -> &'a str {
    let mistyped = mistyped.trim_start_matches('-').to_lowercase();
    let similarity = |name: &str| strsim::jaro_winkler(&mistyped, name);
    known.max_by(|a, b| similarity(a).total_cmp(&similarity(b))).unwrap_or_default()
}

/// The usual fix for a `line` that is not valid TOML. It repeats nothing of the line, which may hold a password.
fn hint(line: &str) -> Option<&'static str> {
    let value = line.split_once('=').map(|(_, value)| value.trim());
    if line.contains(['\u{a0}', '“', '”', '‘', '’']) {
        Some("; the line has a no-break space or a curly quote, so type it anew")
    } else if value?.starts_with('"') && value?.contains('\\') {
        Some("; within single quotes, a backslash means what it does after the flag")
    } else if value?.starts_with(|it: char| it.is_ascii_digit()) && value?.contains([':', '.']) {
        Some("; put an address in quotes")
    } else {
        None
    }
}

/// A value as text. The items of a list are joined by commas, as `--zk` and `--servers` take them.
fn as_text(value: &DeValue<'_>) -> Option<String> {
    Some(match value {
        DeValue::String(text) => text.to_string(),
        DeValue::Integer(number) => {
            i128::from_str_radix(number.as_str(), number.radix()).ok()?.to_string()
        }
        DeValue::Float(number) => number.as_str().into(),
        DeValue::Boolean(flag) => flag.to_string(),
        DeValue::Array(items) => {
            items.iter().map(|item| as_text(item.get_ref())).collect::<Option<Vec<_>>>()?.join(",")
        }
        DeValue::Datetime(_) | DeValue::Table(_) => return None,
    })
}
