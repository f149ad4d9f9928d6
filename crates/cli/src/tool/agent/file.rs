//! The agent's file as keys and values, each with its line. What they mean is not known here.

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
    pub(super) top: Vec<Entry>,
    /// In the file's order.
    pub(super) tables: Vec<Table>,
}

#[derive(Debug)]
pub(super) struct Table {
    pub(super) name: String,
    pub(super) line: usize,
    pub(super) entries: Vec<Entry>,
}

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub(super) key: String,
    /// As it would be typed after the flag.
    pub(super) value: String,
    pub(super) is_list: bool,
    pub(super) line: usize,
}

impl File {
    pub(super) fn read(path: &Path) -> anyhow::Result<Self> {
        let mut saved = Vec::new();
        let shown = path.display();
        let read =
            fs::File::open(path).and_then(|file| file.take(MAX_SIZE + 1).read_to_end(&mut saved));
        ensure!(
            read.with_context(|| format!("cannot read {shown}"))? as u64 <= MAX_SIZE,
            "{shown} is over 4 MiB"
        );
        let text = String::from_utf8(saved).ok().filter(|text| !text.contains('\0'));
        Self::parse(
            path,
            &text.with_context(|| format!("{shown} is not UTF-8 text; save it as that"))?,
        )
    }

    pub(super) fn parse(path: &Path, text: &str) -> anyhow::Result<Self> {
        let mut file = Self { path: path.into(), top: Vec::new(), tables: Vec::new() };
        let ends = Vec::from_iter(text.match_indices('\n').map(|(offset, _)| offset));
        let line = |offset| 1 + ends.partition_point(|end| *end < offset);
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
            let value = as_typed(value.get_ref());
            let value = value.ok_or_else(|| file.error(line, format!("{key:?} {problem}")))?;
            anyhow::Ok(Entry { key, value, is_list, line })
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
                file.tables.push(Table {
                    name: key.get_ref().to_string(),
                    line: line(start),
                    entries,
                });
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

/// What usually mends a `line` that is not TOML. It repeats nothing of the line, which may hold a password.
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

/// A list is its items with commas between them, as `--zk` and `--servers` take it.
fn as_typed(value: &DeValue<'_>) -> Option<String> {
    Some(match value {
        DeValue::String(text) => text.to_string(),
        DeValue::Integer(number) => {
            i128::from_str_radix(number.as_str(), number.radix()).ok()?.to_string()
        }
        DeValue::Float(number) => number.as_str().into(),
        DeValue::Boolean(flag) => flag.to_string(),
        DeValue::Array(items) => {
            items.iter().map(|item| as_typed(item.get_ref())).collect::<Option<Vec<_>>>()?.join(",")
        }
        DeValue::Datetime(_) | DeValue::Table(_) => return None,
    })
}
