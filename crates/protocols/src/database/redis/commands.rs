//! What each of Redis's commands means for a move. A command that is not listed here pins its connection.

use std::collections::HashMap;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::resp::Arguments;

/// The commands that change nothing, so that it is harmless to have run them on a second server.
const READS: &str = "bitcount bitfield_ro bitpos dbsize dump exists expiretime geodist geohash geopos \
georadius_ro georadiusbymember_ro geosearch get getbit getrange hexists hexpiretime hget hgetall hkeys hlen hmget \
hpexpiretime hpttl hrandfield hstrlen httl hvals keys lcs lindex llen lpos lrange mget object pexpiretime pfcount \
pttl randomkey scard sdiff sinter sintercard sismember smembers smismember sort_ro srandmember strlen substr sunion \
touch ttl type xinfo xlen xpending xrange xrevrange zcard zcount zdiff zinter zintercard zlexcount zmscore \
zrandmember zrange zrangebylex zrangebyscore zrank zrevrange zrevrangebylex zrevrangebyscore zrevrank zscore zunion";

/// The commands that a replica refuses before it has run any part of them.
const WRITES: &str = "append bitfield bitop copy decr decrby del expire expireat flushall flushdb geoadd \
georadius georadiusbymember geosearchstore getdel getex getset hdel hexpire hexpireat hgetdel hgetex hincrby \
hincrbyfloat hmset hpersist hpexpire hpexpireat hset hsetex hsetnx incr incrby incrbyfloat linsert lmove lmpop lpop \
lpush lpushx lrem lset ltrim move mset msetnx persist pexpire pexpireat pfadd pfmerge psetex rename renamenx restore \
rpop rpoplpush rpush rpushx sadd sdiffstore set setbit setex setnx setrange sinterstore smove sort spop srem \
sunionstore swapdb unlink xack xackdel xadd xautoclaim xclaim xdel xdelex xgroup xsetid xtrim zadd zdiffstore zincrby \
zinterstore zmpop zpopmax zpopmin zrangestore zrem zremrangebylex zremrangebyrank zremrangebyscore zunionstore";

/// The commands that leave no state in their connection, and are never sent twice.
const OTHERS: &str = "acl bgrewriteaof bgsave config debug failover fcall fcall_ro function info lastsave latency \
lolwut memory migrate module publish pubsub quit replicaof role save shutdown slaveof slowlog spublish \
time wait waitaof";

const KINDS: [(&str, Kind); 24] = [
    (READS, Kind::Read),
    (WRITES, Kind::Write),
    (OTHERS, Kind::Other),
    ("command echo ping", Kind::Ping),
    ("blmove blmpop blpop brpop brpoplpush bzmpop bzpopmax bzpopmin xreadgroup", Kind::BlockingPop),
    ("xread", Kind::BlockingRead),
    ("auth", Kind::Auth),
    ("hello", Kind::Hello),
    ("select readonly readwrite", Kind::Setting),
    ("client", Kind::Client),
    ("reset", Kind::Reset),
    ("multi", Kind::Multi),
    ("exec", Kind::Exec),
    ("discard", Kind::Discard),
    ("watch", Kind::Watch),
    ("unwatch", Kind::Unwatch),
    ("scan", Kind::Scan),
    ("hscan sscan zscan", Kind::KeyScan),
    ("eval eval_ro", Kind::Eval),
    ("evalsha evalsha_ro", Kind::EvalSha),
    ("script", Kind::Script),
    ("psubscribe ssubscribe subscribe", Kind::Subscribe),
    // Each of these has any number of replies.
    ("punsubscribe sunsubscribe unsubscribe", Kind::Mute),
    ("monitor psync replconf sync", Kind::Replicate),
];

/// No name above is longer than this.
const LONGEST_NAME: usize = 24;

static KIND_BY_NAME: LazyLock<HashMap<&[u8], Kind>> = LazyLock::new(|| {
    let each =
        |(names, kind): (&'static str, _)| names.split(' ').map(move |it| (it.as_bytes(), kind));
    KINDS.into_iter().flat_map(each).collect()
});

/// A group of commands that are followed alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    Read,
    Write,
    Other,
    /// It neither reads nor changes any data.
    Ping,
    BlockingPop,
    BlockingRead,
    Auth,
    Hello,
    /// Its latest use is replayed as it is.
    Setting,
    /// A subcommand of CLIENT that is no setting.
    Client,
    Reset,
    Multi,
    Exec,
    Discard,
    Watch,
    Unwatch,
    Scan,
    KeyScan,
    Eval,
    EvalSha,
    Script,
    Subscribe,
    /// After it, replies can no longer be matched with their commands.
    Mute,
    Replicate,
    Unknown,
}

impl Kind {
    /// Whether the command's arguments never matter to the connection's state.
    pub(super) fn is_stateless(self) -> bool {
        use Kind::{BlockingPop, BlockingRead, Other, Ping, Read, Write};
        matches!(self, Read | Write | Other | Ping | BlockingPop | BlockingRead)
    }
}

/// `None` for an empty command, which gets no reply.
pub(super) fn classify(mut arguments: Arguments<'_>) -> Option<Kind> {
    let name = arguments.next()?;
    let mut buffer = [0; LONGEST_NAME];
    let Some(lowercase) = buffer.get_mut(..name.len()) else { return Some(Kind::Unknown) };
    lowercase.iter_mut().zip(name).for_each(|(to, from)| *to = from.to_ascii_lowercase());
    Some(match KIND_BY_NAME.get(&*lowercase).copied().unwrap_or(Kind::Unknown) {
        Kind::Client => match &*arguments.next().unwrap_or_default().to_ascii_lowercase() {
            b"setname" | b"setinfo" | b"no-evict" | b"no-touch" => Kind::Setting,
            b"getname" | b"getredir" | b"help" | b"trackinginfo" => Kind::Ping,
            b"caching" | b"info" | b"kill" | b"list" | b"pause" | b"unblock" | b"unpause" => {
                Kind::Other
            }
            b"reply" => Kind::Mute,
            _ => Kind::Client,
        },
        kind => kind,
    })
}
