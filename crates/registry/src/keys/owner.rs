//! One server as an owner of keys, for as long as one lease holds.

use std::fmt;
use std::future::pending;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use serde_json::json;
use sha2::{Digest, Sha256};
use uuid::Uuid;
use zklb_net::{Address, sys};
use zklb_zk::{
    Client, CreateMode, Ephemeral, Error as ZkError, Lease, MultiError, Operation, ZooKeeper,
};

use super::name::KeyName;
use super::{Holder, Keys, Standing};
use crate::error::Error;
use crate::logged_backoff::LoggedBackoff;

/// A look at the lease takes locks that all keys share, so it holds for this long. That is safe, because a lease ends a
/// tenth of the session timeout before its session can.
const TRUSTED_FOR_US: u64 = 1000;

/// A server's right to own keys. Its calls wait for as long as ZooKeeper is away, so cancel them once it has
/// [ended](Self::ended).
#[derive(Debug)]
pub struct KeyOwner {
    keys: Keys,
    uuid: Uuid,
    /// The name of its znodes.
    id: String,
    lease: Lease,
    is_revoked: AtomicBool,
    /// The uptime in microseconds until which the last look at the lease holds.
    trusted_until: AtomicU64,
    _znode: Ephemeral,
}

/// The ownership of one key. ZooKeeper has only the digest of its secret. So a server that is told the secret can take
/// the key over, and needs no other proof that the teller is the owner.
#[derive(Clone)]
pub struct Claim {
    owner: Uuid,
    secret: [u8; 16],
}

/// The outcome of a try to own a key.
#[derive(Debug)]
pub enum Claimed {
    /// The key is ours, with this fencing token.
    Ours(Claim, u64),
    /// The server at this address owns it.
    Theirs(Address),
}

impl fmt::Debug for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Claim").field("owner", &self.owner).finish_non_exhaustive()
    }
}

impl Claim {
    /// Its bytes, for the next owner.
    pub fn to_bytes(&self) -> Vec<u8> {
        [self.owner.into_bytes(), self.secret].concat()
    }

    /// Reads what [`Self::to_bytes`] has written.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (&[owner, secret], []) = bytes.as_chunks() else { return None };
        Some(Self { owner: Uuid::from_bytes(owner), secret })
    }

    fn holder(&self) -> Holder {
        let digest = Sha256::digest(self.secret);
        let claim = digest[..16].iter().map(|byte| format!("{byte:02x}")).collect();
        Holder { owner: self.owner.simple().to_string(), claim }
    }
}

impl KeyOwner {
    /// Registers a new owner at `address`. It keeps trying until it has a lease.
    pub async fn register(keys: &Keys, address: &Address) -> Self {
        let mut backoff = LoggedBackoff::new(&keys.registry, format!("write {}", keys.owners));
        loop {
            match Self::try_to_register(keys, address).await {
                Ok(owner) => return owner,
                Err(error) => backoff.wait_after(error).await,
            }
        }
    }

    async fn try_to_register(keys: &Keys, address: &Address) -> Result<Self, ZkError> {
        let zk = keys.registry.zookeeper();
        let uuid = sys::unique_id();
        let id = uuid.simple().to_string();
        let path = keys.owners.child(&id).map_err(|error| ZkError::Other(error.to_string()))?;
        let znode = zk.ephemeral(path.clone());
        let (address, claims) = (address.to_string(), keys.claims_path(&id));
        let create = async |client: Client| {
            for folder in [&keys.keys, &keys.owners, &keys.claims] {
                client.mkdir(folder.as_str()).await?;
            }
            znode.creating();
            let both = [
                Operation::Create(path.as_str(), address.as_bytes(), CreateMode::Ephemeral),
                Operation::Create(&claims, &[], CreateMode::Persistent),
            ];
            match client.multi(&both).await.map_err(ZkError::from) {
                Ok(()) | Err(ZkError::NodeExists) => client.check_stat(path.as_str()).await,
                Err(error) => Err(error),
            }
        };
        let stat = zk.retry(&create).await?.ok_or(ZkError::SessionExpired)?;
        znode.created(&stat);
        let lease = zk.lease(stat.ephemeral_owner).await.ok_or(ZkError::SessionExpired)?;
        Ok(Self {
            keys: keys.clone(),
            uuid,
            id,
            lease,
            is_revoked: false.into(),
            trusted_until: 0.into(),
            _znode: znode,
        })
    }

    /// Whether its keys are still its own. This is never true once another server can own them.
    pub fn is_valid(&self) -> bool {
        let now = sys::uptime().as_micros() as u64;
        let is_trusted = now < self.trusted_until.load(Ordering::Relaxed);
        if !is_trusted {
            if !self.lease.is_valid() {
                return false;
            }
            self.trusted_until.store(now + TRUSTED_FOR_US, Ordering::Relaxed);
        }
        !self.is_revoked.load(Ordering::Acquire)
    }

    /// Makes it invalid. Call this before its session is closed.
    pub fn revoke(&self) {
        self.is_revoked.store(true, Ordering::Release);
    }

    /// Waits until the lease has ended, or somebody has deleted the owner's znode. Meanwhile it removes what dead owners
    /// have left.
    pub async fn ended(&self) {
        let path = &self.keys.owner_path(&self.id);
        let deletion = async |client: Client| {
            while let (Some(_), watch) = client.check_and_watch_stat(path).await? {
                watch.changed().await;
            }
            Ok(())
        };
        let deleted = async {
            if self.zk().retry(deletion).await.is_err() {
                pending().await
            }
        };
        tokio::select! {
            () = self.lease.ended() => {}
            () = deleted => {}
            never = self.keys.keep_sweeping() => match never {},
        }
    }

    /// Frees all its keys at once, since the session may have outlasted the lease.
    pub async fn resign(&self) {
        self.revoke();
        let path = &self.keys.owner_path(&self.id);
        let _ = self.zk().retry(async |client| client.delete(path, None).await).await;
    }

    /// The address of any other server that owns `key`.
    pub async fn other_owner_of(&self, key: &KeyName) -> Result<Option<Address>, Error> {
        Ok(match self.read(key).await? {
            Standing::Owned(holder, address) if holder.owner != self.id => Some(address),
            _ => None,
        })
    }

    /// Takes `key` if it is free. The caller must not be using the key, since a claim of this same owner is replaced.
    pub async fn claim(&self, key: &KeyName) -> Result<Claimed, Error> {
        const TRIES: usize = 8;
        for _ in 0..TRIES {
            let previous = match self.read(key).await? {
                Standing::Owned(holder, _) if holder.owner == self.id => Some(holder),
                Standing::Owned(_, address) => return Ok(Claimed::Theirs(address)),
                Standing::Free(previous) => previous,
            };
            if let Some((claim, token)) = self.replace(key, previous).await? {
                return Ok(Claimed::Ours(claim, token));
            }
        }
        Err(self.refused(&ZkError::Other(format!("{key} could not be claimed in {TRIES} tries"))))
    }

    /// Takes `key` over from `previous`, and returns the new claim and its token. Returns `None` if that claim no longer
    /// stands.
    ///
    /// An owner that has told its secret and got no answer calls this with its own claim. Only one of the two succeeds.
    pub async fn take_over(
        &self,
        key: &KeyName,
        previous: &Claim,
    ) -> Result<Option<(Claim, u64)>, Error> {
        self.replace(key, Some(previous.holder())).await
    }

    /// Whether `claim` is that of the key's present owner.
    pub async fn stands(&self, key: &KeyName, claim: &Claim) -> Result<bool, Error> {
        let path = &self.keys.claim_path(key, &claim.holder());
        let stat = self.zk().retry(async |client| client.check_stat(path).await).await;
        stat.map(|stat| stat.is_some()).map_err(|error| self.refused(&error))
    }

    /// Gives `key` up, unless `claim` no longer stands.
    pub async fn release(&self, key: &KeyName, claim: &Claim) -> Result<(), Error> {
        let paths = [self.keys.claim_path(key, &claim.holder()), self.keys.key_path(key.znode())];
        let both = &paths.each_ref().map(|path| Operation::Delete(path));
        match self.zk().retry(async |client| Ok(client.multi(both).await?)).await {
            Ok(()) | Err(ZkError::NoNode) => Ok(()),
            Err(error) => Err(self.refused(&error)),
        }
    }

    async fn read(&self, key: &KeyName) -> Result<Standing, Error> {
        let read = self.zk().retry(async |client| self.keys.read(&client, key).await);
        read.await.map_err(|error| self.refused(&error))
    }

    /// Whether the transaction has succeeded is told by a read behind it, since a try on a lost connection may have.
    async fn replace(
        &self,
        key: &KeyName,
        previous: Option<Holder>,
    ) -> Result<Option<(Claim, u64)>, Error> {
        let claim = Claim { owner: self.uuid, secret: sys::unique_id().into_bytes() };
        let holder = claim.holder();
        let data = json!(holder).to_string().into_bytes();
        let own = self.keys.owner_path(&self.id);
        let path = self.keys.key_path(key.znode());
        let new = self.keys.claim_path(key, &holder);
        let old = previous.map(|previous| self.keys.claim_path(key, &previous));

        let mut steps =
            vec![Operation::Check(&own), Operation::Create(&new, &[], CreateMode::Persistent)];
        match &old {
            Some(old) => steps.extend([Operation::Delete(old), Operation::SetData(&path, &data)]),
            None => steps.push(Operation::Create(&path, &data, CreateMode::Persistent)),
        }
        let attempt = async |client: Client| {
            let (written, read) = tokio::join!(client.multi(&steps), client.get_data(&path));
            match (written, read) {
                (_, Ok((found, stat))) if found == data => Ok(Some(stat.mzxid as u64)),
                (_, Err(error)) if error != ZkError::NoNode => Err(error),
                (Ok(()), _) => Ok(None),
                (
                    Err(MultiError {
                        index: Some(2..),
                        cause: ZkError::NoNode | ZkError::NodeExists,
                    }),
                    _,
                ) => Ok(None),
                (Err(error), _) => Err(error.into()),
            }
        };
        let token = self.zk().retry(&attempt).await.map_err(|error| self.refused(&error))?;
        Ok(token.map(|token| (claim, token)))
    }

    fn zk(&self) -> &ZooKeeper {
        self.keys.registry.zookeeper()
    }

    fn refused(&self, error: &ZkError) -> Error {
        Error::Refused { path: self.keys.keys.to_string(), cause: self.zk().explain(error) }
    }
}
