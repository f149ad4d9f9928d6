//! Logging in to a server, and asking it for its role and its replication offset.

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64;

use super::resp::{FOREIGN, converse, encode};
use crate::database::session::Sighting;
use crate::database::{Blob, Error, Link, Report, Socket};
use crate::{History, Position, Role};

/// Each Sentinel has two connections to a server, of which one subscribes to this channel.
const SENTINEL_CHANNEL: &[u8] = b"__sentinel__:hello";

/// The AUTH command of a session, if it has sent one.
#[derive(Clone, Debug)]
pub struct Login(pub(super) Option<Blob>);

impl Login {
    /// Returns the server, unless the user may not ask for it.
    pub(in crate::database) async fn log_in(
        &self,
        link: &mut Link<impl Socket>,
    ) -> Result<Option<Sighting>, Error> {
        if let Some(command) = &self.0 {
            converse(link, command, 1).await?;
        }
        match sight(link).await {
            Err(Error::Refused(_)) => Ok(None),
            sighted => sighted.map(Some),
        }
    }
}

/// Logs in if there is a `password`, and asks for the server's role.
pub async fn check(
    link: &mut Link<impl Socket>,
    user: Option<&str>,
    password: Option<&Blob>,
) -> Result<Report, Error> {
    match (user, password.map(|it| &it[..])) {
        (None, None) => Vec::new(),
        (None, Some(password)) => converse(link, &encode(&[b"AUTH", password]), 1).await?,
        (Some(user), password) => {
            let login = encode(&[b"AUTH", user.as_bytes(), password.unwrap_or_default()]);
            converse(link, &login, 1).await?
        }
    };
    // INFO alone is answered even while the data are being loaded.
    converse(link, &encode(&[b"PING"]), 1).await?;
    let info = Info::read(link).await?;
    let sentinels =
        match converse(link, &encode(&[b"PUBSUB", b"NUMSUB", SENTINEL_CHANNEL]), 1).await {
            Err(Error::Refused(_)) => None,
            replies => replies?
                .first()
                .and_then(|it| str::from_utf8(it).ok()?.rsplit(':').next()?.trim().parse().ok()),
        };
    let replicas = info.number("connected_slaves").unwrap_or(0) as u32;
    let own_connections = replicas.saturating_add(sentinels.unwrap_or(0_u32).saturating_mul(2));
    Ok(Report { position: info.sighting()?.position, own_connections })
}

pub(in crate::database) async fn sight(link: &mut Link<impl Socket>) -> Result<Sighting, Error> {
    Info::read(link).await?.sighting()
}

/// The replies to INFO for two of its sections.
struct Info(Vec<Bytes>);

impl Info {
    async fn read(link: &mut Link<impl Socket>) -> Result<Self, Error> {
        let commands = [encode(&[b"INFO", b"replication"]), encode(&[b"INFO", b"server"])];
        converse(link, &commands.concat(), 2).await.map(Self)
    }

    fn get(&self, name: &str) -> Option<&str> {
        let mut lines = self.0.iter().flat_map(|reply| reply.split(|byte| *byte == b'\n'));
        let value =
            lines.find_map(|line| line.strip_prefix(name.as_bytes())?.strip_prefix(b":"))?;
        str::from_utf8(value.trim_ascii()).ok()
    }

    fn number(&self, name: &str) -> Option<u64> {
        self.get(name)?.parse().ok()
    }

    fn sighting(&self) -> Result<Sighting, Error> {
        if self.get("redis_mode").is_some_and(|mode| mode != "standalone") {
            return Err(Error::Refused("it is a Sentinel or a node of a cluster".into()));
        }
        // A primary takes no more writes once its FAILOVER has begun.
        let is_primary = self.get("role") == Some("master")
            && self.get("master_failover_state").is_none_or(|state| state == "no-failover");
        let previous =
            self.get("master_replid2").filter(|id| id.bytes().any(|digit| digit != b'0'));
        let position = Position {
            role: if is_primary { Role::Primary } else { Role::Replica },
            history: History::Redis {
                id: self.get("master_replid").ok_or(FOREIGN)?.into(),
                previous: previous.map(Into::into),
            },
            offset: self.number("master_repl_offset").ok_or(FOREIGN)?,
            branched_at: self
                .number("second_repl_offset")
                .and_then(|first_new| first_new.checked_sub(1)),
        };
        let incarnation = xxh3_64(self.get("run_id").unwrap_or_default().as_bytes());
        Ok(Sighting { position, incarnation })
    }
}
