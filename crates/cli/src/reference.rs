//! Generates `docs/reference/flags.md` from the definitions of the flags, and fails if the page is out of date.

use std::fmt::Write;
use std::{env, fs};

use clap::{Arg, Args, Command};

use crate::config::agent::AGENT;
use crate::config::client::{LISTENER, NOT_INHERITED_BY_LISTENERS, SESSION_CLIENT};
use crate::config::role::Role;
use crate::config::server::{FORWARDER, FRAMED_SERVER, OBSERVER};
use crate::config::shared::Logging;
use crate::tool;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/reference/flags.md");
const REGENERATE: &str = "UPDATE_REFERENCE=1 cargo test --package zklb --lib reference";

static ROLES: [(char, &Role); 5] = [
    ('L', &LISTENER),
    ('F', &FORWARDER),
    ('O', &OBSERVER),
    ('S', &FRAMED_SERVER),
    ('C', &SESSION_CLIENT),
];

/// The heading of the flags that only subcommands of `zklb` have.
const TOOL: &str = "Subcommands of zklb";
/// A flag that more subcommands than this share is listed as one of `zklb` as a whole.
const MAX_NAMED_SUBCOMMANDS: usize = 3;

const INTRODUCTION: &str = "\
# Flags, variables and keys

**For** names the subcommands of `zklb` that take a flag, and these roles:

- **L**, listener: `client-runner --listen`
- **F**, forwarder: `work-server --forward`
- **O**, observer: `work-server --observe`
- **S**, session server: any other `work-server`
- **C**, session client: any other `client-runner`

A flag of another role is refused. Its variable is ignored, as is an empty one. A flag wins over its variable, and a
[live setting](settings.md) over both, except for a listener's `--drain-timeout`.
`ZKLB_TLS_CA`, `ZKLB_TLS_CERT` and `ZKLB_TLS_KEY` stand in for the servers' and
clients' own variables. Times and sizes take a unit: `100ms`, `64KiB`. `zklb` logs at `warn` by default, except the agent.

In the [agent's file](../guides/agent.md), a key is the flag's name without `--`, and wins over the variable. **Key** says
where it goes: in a `[[listener]]`, in a `[[server]]`, in `both`, or only at the `top`. A table's key may also stand at the
top, for all tables that take it, unless marked `only`.
";

/// A flag with one meaning, and everything that takes it.
struct Row {
    flag: Arg,
    section: String,
    roles: String,
    subcommands: Vec<String>,
}

impl Row {
    fn name(&self) -> &str {
        self.flag.get_long().unwrap()
    }

    fn users(&self) -> String {
        let subcommands = match self.subcommands.len() > MAX_NAMED_SUBCOMMANDS {
            true => vec!["zklb"],
            false => self.subcommands.iter().map(String::as_str).collect(),
        };
        let roles = Some(self.roles.as_str()).filter(|roles| !roles.is_empty());
        Vec::from_iter(roles.into_iter().chain(subcommands)).join(", ")
    }

    fn place_of_key(&self) -> &'static str {
        match (self.roles.contains('L'), self.roles.contains(['F', 'O'])) {
            (false, false) => "",
            _ if AGENT.has(self.name()) => "top",
            (true, true) => "both",
            (true, false) if NOT_INHERITED_BY_LISTENERS.contains(&self.name()) => "listener only",
            (true, false) => "listener",
            (false, true) => "server",
        }
    }

    fn cells(&self) -> [String; 6] {
        let help = self.flag.get_help().unwrap().to_string().replace('\\', r"\\");
        let (meaning, described) = help.split_once(" [default: ").unwrap_or((&help, ""));
        let mut meaning = meaning.to_owned();
        let mut usage = format!("--{}", self.name());
        if self.flag.get_action().takes_values() {
            write!(usage, " {}", self.flag.get_value_names().unwrap()[0]).unwrap();
            let choices = self.flag.get_possible_values();
            if !choices.is_empty() {
                let names = Vec::from_iter(choices.iter().map(|choice| choice.get_name()));
                write!(meaning, " ({})", names.join(", ")).unwrap();
            }
        }
        let default = match self.flag.get_default_values() {
            [value] => format!("`{}`", value.display()),
            _ => described.trim_end_matches(']').into(),
        };
        let variable = self.flag.get_env().map(|name| format!("`{}`", name.display()));
        let variable = variable.unwrap_or_default();
        [format!("`{usage}`"), self.users(), variable, self.place_of_key().into(), default, meaning]
    }
}

#[derive(Default)]
struct Rows(Vec<Row>);

impl Rows {
    /// Finds the row of `flag`, or adds it under `section`.
    fn entry(&mut self, flag: &Arg, section: &str) -> &mut Row {
        let is_same = |row: &Row| {
            row.flag.get_long() == flag.get_long()
                && row.flag.get_env() == flag.get_env()
                && row.flag.get_help() == flag.get_help()
        };
        let index = self.0.iter().position(is_same).unwrap_or_else(|| {
            let section = section.into();
            self.0.push(Row {
                flag: flag.clone(),
                section,
                roles: String::new(),
                subcommands: Vec::new(),
            });
            self.0.len() - 1
        });
        &mut self.0[index]
    }

    /// Adds the flags of `command` and of its own subcommands, as those of `zklb name`.
    fn add_subcommand(&mut self, name: &str, command: &Command, logging: &Command) {
        let flags = command.get_arguments().chain(logging.get_arguments());
        for flag in flags.filter(|flag| flag.get_long().is_some() && !flag.is_hide_set()) {
            let users = &mut self.entry(flag, TOOL).subcommands;
            if !users.iter().any(|user| user == name) {
                users.push(name.into());
            }
        }
        command.get_subcommands().for_each(|nested| self.add_subcommand(name, nested, logging));
    }
}

fn generate() -> String {
    let logging = Logging::augment_args(Command::new(""));
    let mut rows = Rows::default();
    for (letter, role) in ROLES {
        for flag in role.flags.iter().chain(logging.get_arguments()) {
            rows.entry(flag, flag.get_help_heading().unwrap()).roles.push(letter);
        }
    }
    let zklb = tool::Flags::augment_args(Command::new("zklb"));
    for subcommand in zklb.get_subcommands().filter(|it| !it.is_hide_set()) {
        rows.add_subcommand(subcommand.get_name(), subcommand, &logging);
    }

    let mut page = format!("{INTRODUCTION}\n<!-- Generated by: {REGENERATE} -->\n");
    let mut rows = rows.0;
    while let Some(section) = rows.first().map(|row| row.section.clone()) {
        let cells = Vec::from_iter(
            rows.extract_if(.., |row| row.section == section).map(|row| row.cells()),
        );
        write!(page, "\n## {section}\n\n{}", table(&cells)).unwrap();
    }
    page
}

/// A Markdown table, without the columns that are empty throughout.
fn table(rows: &[[String; 6]]) -> String {
    let columns =
        Vec::from_iter((0..6).filter(|column| rows.iter().any(|row| !row[*column].is_empty())));
    let line = |cells: &[String; 6]| {
        format!("|{}|\n", Vec::from_iter(columns.iter().map(|column| &*cells[*column])).join("|"))
    };
    let header = ["Flag", "For", "Variable", "Key", "Default", "Meaning"].map(String::from);
    [header, ["---"; 6].map(String::from)].iter().chain(rows).map(line).collect()
}

#[test]
fn the_page_of_flags_is_up_to_date() {
    let page = generate();
    if env::var_os("UPDATE_REFERENCE").is_some() {
        fs::write(PAGE, &page).unwrap();
    }
    let is_current = fs::read_to_string(PAGE).is_ok_and(|saved| saved == page);
    assert!(is_current, "docs/reference/flags.md is out of date; regenerate it with: {REGENERATE}");
}
