//! Reading a session's state from the catalogs, and making it again on another server.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::check::{Writes, ask_position, read_position};
use super::message::c_string;
use super::prepare::find_prepare;
use super::scanner::Scanner;
use super::script::{Answers, OWN_STATEMENT, Script, unexpected};
use super::{Backend, Frames, Session, Unnamed};
use crate::Role;
use crate::database::error::excerpt;
use crate::database::interned::Interned;
use crate::database::session::Snapshot;
use crate::database::{Blob, Error, Link, Pin, Reading, Socket};

/// The settings that change what a query answers. Their values go along even if the session has not set them, since
/// the other server may have other defaults.
const MEANINGFUL_SETTINGS: &str = "search_path,TimeZone,DateStyle,IntervalStyle,extra_float_digits,\
bytea_output,standard_conforming_strings,default_text_search_config,lc_monetary,lc_numeric,lc_time,\
row_security,default_transaction_isolation,array_nulls,backslash_quote,transform_null_equals,\
xmlbinary,xmloption,timezone_abbreviations,quote_all_identifiers";

/// The last two columns are the names of the settings that have a default for the role or the database, and the first
/// thing found that cannot be carried.
const SETTINGS: &str = "\
select coalesce(pg_catalog.array_agg(name) filter (where source = 'session'), '{}'),
  coalesce(pg_catalog.array_agg(setting) filter (where source = 'session'), '{}'),
  session_user, pg_catalog.current_setting('role'),
  pg_catalog.concat_ws(',', pg_catalog.string_agg(name, ',') filter (where source <> 'session'),
    (select pg_catalog.string_agg(distinct custom, ',') from pg_catalog.pg_db_role_setting,
      pg_catalog.unnest(setconfig) line, pg_catalog.split_part(line, '=', 1) custom where custom like '%.%')),
  case
    when exists (select from pg_catalog.pg_depend
      where refclassid = 'pg_catalog.pg_namespace'::pg_catalog.regclass
        and refobjid = pg_catalog.pg_my_temp_schema()) then 'temporary'
    when exists (select from pg_catalog.pg_get_replication_slots()
      where temporary and active_pid = pg_catalog.pg_backend_pid()) then 'temporary'
    when exists (select from pg_catalog.pg_cursor() where is_holdable) then 'cursor'
    when exists (select from pg_catalog.pg_listening_channels()) then 'listening'
    when exists (select from pg_catalog.pg_lock_status()
      where locktype = 'advisory' and pid = pg_catalog.pg_backend_pid()) then 'lock'
  end
from pg_catalog.pg_show_all_settings()
where source in ('session', 'user', 'database', 'database user')
  and name not in ('transaction_isolation', 'transaction_read_only', 'transaction_deferrable')";

const VALUES_BY_NAME: &str = "\
select array(select pg_catalog.current_setting(name, true)
  from pg_catalog.unnest(pg_catalog.string_to_array($1, ',')) name)";

const STATEMENTS: &str = "\
select name, pg_catalog.left(statement, 1048576), from_sql, parameter_types::pg_catalog.oid[]
from pg_catalog.pg_prepared_statement() order by name collate \"C\"";
const LONGEST_STATEMENT: usize = 1 << 20;

/// The users' functions and views that may leave state which no catalog lists. Ids from 16384 up are the users', and
/// 2078 and 1599 are those of `set_config` and `setseed`. A row without a source stands for a language or an extension
/// whose code has variables that last for the session.
const ROUTINES: &str = "\
select proname::text, source from pg_catalog.pg_proc, pg_catalog.concat(
    case when prosrc = '' then pg_catalog.pg_get_functiondef(oid) else prosrc end,
    '; set ', pg_catalog.array_to_string(proconfig, '; set ')) source
  where oid >= 16384 and source ~* $1
union all
select ev_class::pg_catalog.regclass::text, pg_catalog.pg_get_ruledef(oid) from pg_catalog.pg_rewrite
  where oid >= 16384 and ev_action::text ~ ':funcid (2078|1599) '
union all
select 'code in ' || lanname, null from pg_catalog.pg_language where lanispl and lanname <> 'plpgsql'
union all
select 'code of the extension ' || extname, null from pg_catalog.pg_extension
  where extname in ('hypopg', 'isn', 'orafce', 'pg_variables', 'session_variable', 'set_user')";
const SUSPECT_SOURCE: &[u8] =
    br#"set_config|setseed|dblink_connect|pg_backup_start|pg_start_backup|origin_session_setup|load\s*'|set\s+((session|local)\s+)?(seed|["\w$]*\s*[-/.'%$&])"#;

/// `lastval` fails in a session that has drawn no number, and an error would be logged.
const SEQUENCE_VALUE: &str = "\
do $$ begin perform pg_catalog.lastval(); raise info 'has drawn';
exception when object_not_in_prerequisite_state then end $$";

/// Nothing that is asked of a session may wait long for a lock, since its client waits too.
const LIMIT_WAITS: &str = "select pg_catalog.set_config('lock_timeout', '200ms', true)";
/// These run with the rights of the login under the session's `search_path`, so every name in them is qualified.
const SET: &str = "select pg_catalog.set_config($1, $2, false)";
const SET_ALL: &str = "\
select pg_catalog.set_config(name, value, false) from rows from (
  pg_catalog.unnest($1::pg_catalog.text[]), pg_catalog.unnest($2::pg_catalog.text[])) setting (name, value)";
const SET_DIFFERING: &str = "\
select pg_catalog.set_config(name, value, false) from rows from (
  pg_catalog.unnest(pg_catalog.string_to_array($1, ',')), pg_catalog.unnest($2::pg_catalog.text[]))
  setting (name, value)
where value is not null and (value operator(pg_catalog.=) pg_catalog.current_setting(name, true)) is not true";

/// What the catalogs say of a session. Its texts are in the client's encoding.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(in crate::database) struct State {
    /// The names and the values of the settings that the session has set, as two array literals.
    set_names: Interned,
    set_values: Interned,
    /// The names of the settings that have a default for the role or the database, with commas between them.
    default_names: Interned,
    /// The values of the meaningful settings, of the custom ones and of those with a default, as an array literal.
    other_values: Interned,
    session_user: Interned,
    role: Interned,
    statements: Box<[Statement]>,
    /// A hash of the types that the statements take and give.
    descriptions: u64,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Statement {
    /// The body of a Parse message.
    Parsed(Interned),
    Prepared {
        name: Interned,
        sql: Interned,
    },
}

impl Statement {
    fn from_row([name, sql, from_sql, types]: [Bytes; 4]) -> Result<Self, Error> {
        if sql.len() >= LONGEST_STATEMENT {
            return Err(Pin::TooLarge.into());
        }
        if *from_sql == *b"t" {
            let sql = find_prepare(&sql, &name).ok_or(Pin::PreparedStatement)?;
            return Ok(Self::Prepared { name: name[..].into(), sql: sql.into() });
        }
        let types = str::from_utf8(&types).map_err(|_| unexpected())?;
        let ids = types.split(['{', ',', '}']).filter_map(|id| id.parse().ok());
        let ids = Vec::from_iter(ids.flat_map(u32::to_be_bytes));
        let count = ((ids.len() / 4) as u16).to_be_bytes();
        Ok(Self::Parsed(Blob([&name[..], b"\0", &sql, b"\0", &count, &ids].concat()).into()))
    }

    fn name(&self) -> &[u8] {
        match self {
            Self::Parsed(body) => c_string(body).unwrap_or_default().0,
            Self::Prepared { name, .. } => name,
        }
    }
}

impl Session {
    /// Asks the session for its state. What its client is to hear meanwhile is appended to `outbox`.
    pub(in crate::database) async fn read_state(
        &mut self,
        link: &mut Link<impl Socket>,
        reading: Reading,
        outbox: &mut Vec<u8>,
    ) -> Result<Snapshot, Error> {
        let mut script = Script::new();
        script.query(SETTINGS, &[]);
        script.query(LIMIT_WAITS, &[]);
        script.query(STATEMENTS, &[]);
        script.query(ROUTINES, &[SUSPECT_SOURCE]);
        ask_position(&mut script);
        let mut answers = self.run(script, link, outbox).await?;

        let [set_names, set_values, session_user, role, default_names, obstacle] = answers.row()?;
        match &*obstacle {
            b"temporary" => Err(Pin::TemporaryObjects),
            b"cursor" => Err(Pin::Cursor),
            b"listening" => Err(Pin::Listening),
            b"lock" => Err(Pin::AdvisoryLock),
            _ => Ok(()),
        }?;
        answers.row::<1>()?;
        let statements = self.read_statements(answers.rows()?)?;
        self.read_routines(answers.rows()?)?;
        // An idle session's own writes have been flushed, and a crash may lose the rest.
        let writes = if reading == Reading::WhenIdle { Writes::Flushed } else { Writes::Inserted };
        let server = read_position(&mut answers, writes)?;

        // Without its sequences' values, a session gets an error and never a wrong one. So one that has never asked
        // for such a value is better moved than ended.
        let minds_sequences = server.position.role == Role::Primary
            && (reading == Reading::BeforeMove || self.hints.uses_sequence_value);
        let mut script = Script::new();
        script.query(VALUES_BY_NAME, &[&self.names_of_other_settings(&default_names)]);
        script.query(LIMIT_WAITS, &[]);
        // This fails for a statement whose result has changed since its client was told of it.
        statements.iter().for_each(|statement| script.describe(statement.name()));
        if minds_sequences {
            script.query(SEQUENCE_VALUE, &[]);
        }
        let mut answers = self.run(script, link, outbox).await?;
        if answers.notices.iter().any(|notice| notice == "has drawn") {
            return Err(Pin::SequenceValue.into());
        }
        let [other_values] = answers.row()?;
        let state = State {
            set_names: set_names[..].into(),
            set_values: set_values[..].into(),
            default_names: default_names[..].into(),
            other_values: other_values[..].into(),
            session_user: session_user[..].into(),
            role: role[..].into(),
            statements: statements.into(),
            descriptions: answers.descriptions,
        };
        Ok(Snapshot { server, postgres: Some(state.into()) })
    }

    /// Makes `state` on the new `backend`, and goes on with that. The client is told through `outbox` of the parameters
    /// that differ there.
    pub(in crate::database) async fn restore(
        &mut self,
        state: &State,
        mut backend: Backend,
        link: &mut Link<impl Socket>,
        outbox: &mut Vec<u8>,
    ) -> Result<(), Error> {
        let mut script = Script::new();
        // All that follows is in this encoding.
        if let Some(encoding) = self.parameters.get(b"client_encoding")
            && backend.parameters.get(b"client_encoding") != Some(encoding)
        {
            script.query(SET, &[b"client_encoding", encoding]);
        }
        script.query(SET_ALL, &[&state.set_names, &state.set_values]);
        script.query(
            SET_DIFFERING,
            &[&self.names_of_other_settings(&state.default_names), &state.other_values],
        );
        // These come after the settings, which may need the rights of the login.
        if backend.parameters.get(b"session_authorization") != Some(&*state.session_user) {
            script.query(SET, &[b"session_authorization", &state.session_user]);
        }
        script.query(SET, &[b"role", &state.role]);
        script.query(LIMIT_WAITS, &[]);
        for statement in &state.statements {
            match statement {
                Statement::Parsed(body) => script.parse(body),
                Statement::Prepared { sql, .. } => script.query(&**sql, &[]),
            }
            script.describe(statement.name());
        }
        if let Unnamed::Parsed(body) = &self.unnamed {
            script.parse(body);
        }
        let mut unsolicited = Vec::new();
        if script.run(link, &mut unsolicited).await?.descriptions != state.descriptions {
            return Err(Pin::PreparedStatement.into());
        }
        // A setting can make every transaction fail, as `serializable` does on a replica.
        if memchr::memmem::find(&state.other_values, b"serializable").is_some() {
            let mut script = Script::new();
            script.query("select", &[]);
            script.run(link, &mut unsolicited).await?;
        }
        for_each_status(&unsolicited, |body| _ = backend.parameters.update(body));

        backend.parameters.announce_changes(&self.parameters, outbox);
        self.parameters = backend.parameters;
        self.backend_key = backend.key;
        self.responses = Frames::default();
        self.withheld = Blob::default();
        self.farewell = None;
        Ok(())
    }

    async fn run(
        &mut self,
        script: Script,
        link: &mut Link<impl Socket>,
        outbox: &mut Vec<u8>,
    ) -> Result<Answers, Error> {
        let mut unsolicited = Vec::new();
        let answers = script.run(link, &mut unsolicited).await;
        for_each_status(&unsolicited, |body| {
            self.hints.note_changed_parameter(self.parameters.update(body));
        });
        outbox.extend(unsolicited);
        answers
    }

    fn read_statements(&mut self, mut rows: Vec<[Bytes; 4]>) -> Result<Vec<Statement>, Error> {
        rows.retain(|[name, ..]| OWN_STATEMENT.strip_suffix(b"\0") != Some(name));
        let has_literal = |[_, sql, ..]: &[Bytes; 4]| sql.contains(&b'\'');
        if !rows.iter().any(has_literal) {
            self.hints.has_outdated_literals = false;
        }
        self.hints.has_prepared = !rows.is_empty();
        if self.hints.has_outdated_literals {
            return Err(Pin::PreparedStatement.into());
        }
        rows.into_iter().map(Statement::from_row).collect()
    }

    /// Which functions a session has run cannot be known, so it is taken to have run them all.
    fn read_routines(&mut self, rows: Vec<[Bytes; 2]>) -> Result<(), Pin> {
        for [name, source] in rows {
            let found = Scanner::scan(&source);
            if source.is_empty()
                || found.has_computed_name
                || found.lasting.is_some()
                || !found.name_parameters.is_empty()
            {
                return Err(Pin::Routine(excerpt(&name)));
            }
            found.names.into_iter().for_each(|name| self.hints.add_name(name));
        }
        self.hints.pin().map_or(Ok(()), Err)
    }

    fn names_of_other_settings(&self, with_defaults: &[u8]) -> Vec<u8> {
        let custom = self.hints.names.iter().map(String::as_bytes);
        let all = [MEANINGFUL_SETTINGS.as_bytes()].into_iter().chain(custom).chain([with_defaults]);
        Vec::from_iter(all.filter(|names| !names.is_empty())).join(&b',')
    }
}

/// Calls `read` with the body of each ParameterStatus among the whole `messages`.
fn for_each_status(mut messages: &[u8], mut read: impl FnMut(&[u8])) {
    let mut frames = Frames::default();
    while let Ok(Some(piece)) = frames.next(&mut messages) {
        if piece.tag == b'S' {
            read(piece.body);
        }
    }
}
