//! The machines that follow PostgreSQL and Redis.

use std::time::{Duration, Instant};

use zklb_protocols::database::postgres::{self, Backend, Login, Startup};
use zklb_protocols::database::{Database, Orders};
use zklb_protocols::{Machine, Peer};

/// Follows the input as a PostgreSQL session.
pub fn postgres(data: &[u8]) {
    let login = Login { startup: Startup::new(&[("user", "app")]), password: None };
    let session = postgres::Session::new(login, Backend::default(), true);
    passes_every_byte(Database::postgres(session, Instant::now()), data);
}

/// Follows the input as a connection to a Redis primary.
pub fn redis(data: &[u8]) {
    let mut database = Database::redis(Instant::now());
    database.as_redis().unwrap().configure(<_>::default(), true);
    passes_every_byte(database, data);
}

/// A machine passes each peer's bytes on unchanged and in order, however they are cut and whenever it is paused or
/// saved. All that it may keep back is a tail of them, which it then admits to holding.
///
/// The input is a series of pieces, each of which is a byte of flags, a byte with its length, and its bytes.
fn passes_every_byte(mut database: Database, mut data: &[u8]) {
    let mut now = Instant::now();
    let mut sent = [Vec::new(), Vec::new()];
    let mut received = [Vec::new(), Vec::new()];
    while let Some(([flags, length], rest)) = data.split_first_chunk() {
        let piece;
        (piece, data) = rest.split_at(rest.len().min((*length).into()));
        let source = if flags & 1 == 0 { Peer::Client } else { Peer::Server };
        now += Duration::from_millis((flags >> 3).into());
        if flags & 4 != 0 && database.can_be_saved() {
            let saved = serde_json::to_string(&database.save()).unwrap();
            database = Database::resume(serde_json::from_str(&saved).unwrap(), now);
        }
        database.set_orders(Orders { is_paused: flags & 2 != 0, ..Orders::default() }, now);
        sent[source as usize].extend(piece);
        database.pass_all(source, piece, now, &mut |passed, _| {
            received[source as usize].extend(passed)
        });
        database.next_step(now);
        database.pin().into_iter().for_each(crate::assert_safe_to_log);
        assert!(sent[source as usize].starts_with(&received[source as usize]));
        assert!(sent == received || !database.can_be_saved());
    }
    received[Peer::Server as usize].extend(database.goodbye());
    assert!(received[Peer::Server as usize].starts_with(&sent[Peer::Server as usize]));
}
