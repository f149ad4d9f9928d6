//! Asking a server for its role and its position in the write-ahead log.

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64;

use super::message::TERMINATE;
use super::script::{Answers, Script, unexpected};
use super::{Login, Startup};
use crate::database::session::Sighting;
use crate::database::{Blob, Error, Link, Report, Socket};
use crate::{History, Position, Role};

/// Any user may run this. A replica's timeline can be out of date without the rights of `pg_monitor`.
const POSITION: &str = "\
select pg_catalog.pg_is_in_recovery(), system_identifier,
  extract(epoch from pg_catalog.pg_postmaster_start_time()),
  pg_catalog.pg_last_wal_replay_lsn(),
  case when not pg_catalog.pg_is_in_recovery() then pg_catalog.pg_current_wal_flush_lsn() end,
  case when not pg_catalog.pg_is_in_recovery() then pg_catalog.pg_current_wal_insert_lsn() end,
  case when not pg_catalog.pg_is_in_recovery()
    then pg_catalog.left(pg_catalog.pg_walfile_name(pg_catalog.pg_current_wal_lsn()), 8)
    else pg_catalog.to_hex(greatest((pg_catalog.pg_control_checkpoint()).timeline_id,
      (pg_catalog.pg_control_recovery()).min_recovery_end_timeline,
      (pg_catalog.pg_stat_get_wal_receiver()).received_tli)) end
from pg_catalog.pg_control_system()";

/// The port of another user's connection shows only to a member of `pg_monitor`.
const OWN_CONNECTIONS: &str = "\
select count(*) from pg_catalog.pg_stat_activity
where client_port > 0 and (backend_type = 'walsender' or application_name like 'Patroni%')";

/// The size of a page of the log, and those of the headers that a page can begin with.
const PAGE: u64 = 8192;
const PAGE_HEADERS: [u64; 2] = [24, 40];

/// Which of a primary's writes count toward its position.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Writes {
    /// Those on its disk, which are all that a replica can have been sent.
    Flushed,
    /// Also those that are still in memory, such as an asynchronous commit.
    Inserted,
}

/// Logs in as `user`, and asks for the server's role.
pub async fn check(
    link: &mut Link<impl Socket>,
    user: &str,
    password: Option<&Blob>,
    is_private: bool,
) -> Result<Report, Error> {
    let parameters = [("user", user), ("database", "postgres"), ("application_name", "zklb check")];
    let login = Login { startup: Startup::new(&parameters), password: password.cloned() };
    login.log_in(link, is_private).await?;
    let mut script = Script::new();
    ask_position(&mut script);
    script.query(OWN_CONNECTIONS, &[]);
    let mut answers = script.run(link, &mut Vec::new()).await?;
    let server = read_position(&mut answers, Writes::Flushed)?;
    let [own_connections] = answers.row()?;
    let own_connections = text(&own_connections).parse().map_err(|_| unexpected())?;
    link.send(TERMINATE).await?;
    Ok(Report { position: server.position, own_connections })
}

pub(in crate::database) async fn sight(link: &mut Link<impl Socket>) -> Result<Sighting, Error> {
    let mut script = Script::new();
    ask_position(&mut script);
    let mut answers = script.run(link, &mut Vec::new()).await?;
    read_position(&mut answers, Writes::Inserted)
}

pub(super) fn ask_position(script: &mut Script) {
    script.query(POSITION, &[]);
}

pub(super) fn read_position(answers: &mut Answers, writes: Writes) -> Result<Sighting, Error> {
    let [in_recovery, system, started, replayed, flushed, inserted, timeline] = answers.row()?;
    let timeline = u32::from_str_radix(text(&timeline), 16).map_err(|_| unexpected())?;
    let history = History::Postgres { system: text(&system).into(), timeline };
    let (role, offset, branched_at) = match (text(&in_recovery), writes) {
        ("t", _) => (Role::Replica, lsn(&replayed), None),
        (_, Writes::Flushed) => (Role::Primary, lsn(&flushed), lsn(&replayed)),
        (_, Writes::Inserted) => {
            (Role::Primary, lsn(&inserted).map(end_of_records), lsn(&replayed))
        }
    };
    let position = Position { role, history, offset: offset.ok_or_else(unexpected)?, branched_at };
    Ok(Sighting { position, incarnation: xxh3_64(&started) })
}

/// The insert position is past the header of a page that has no record yet, which no replica reaches.
fn end_of_records(inserted: u64) -> u64 {
    let in_page = inserted % PAGE;
    if PAGE_HEADERS.contains(&in_page) { inserted - in_page } else { inserted }
}

fn lsn(value: &Bytes) -> Option<u64> {
    let (high, low) = text(value).split_once('/')?;
    let [high, low] = [high, low].map(|half| u32::from_str_radix(half, 16).ok().map(u64::from));
    Some(high? << 32 | low?)
}

fn text(value: &Bytes) -> &str {
    str::from_utf8(value).unwrap_or_default()
}
