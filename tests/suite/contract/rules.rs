//! What zklb relies on of ZooKeeper and its client. The suite checks the real ones against this, and the
//! simulation its model.

use std::time::Duration;

use futures_util::FutureExt;
use zklb_zk::is_transient;
use zklb_zk::zookeeper_client::{
    Acls, Client, CreateMode, CreateOptions, Error, EventType, MultiReadResult, MultiWriteError,
    SessionInfo, SessionState,
};

const PERSISTENT: &CreateOptions<'_> = &CreateMode::Persistent.with_acls(Acls::anyone_all());
const EPHEMERAL: &CreateOptions<'_> = &CreateMode::Ephemeral.with_acls(Acls::anyone_all());
const SEQUENTIAL: &CreateOptions<'_> =
    &CreateMode::EphemeralSequential.with_acls(Acls::anyone_all());

/// One server, which can also be reached through a proxy.
pub trait Subject {
    fn address(&self) -> String;

    fn proxy_address(&self) -> String;

    /// While it is silent, the proxy holds all bytes back.
    async fn silence_proxy(&mut self, silent: bool);

    /// Kills the server, and starts it again after `outage`.
    async fn restart(&mut self, outage: impl Future<Output = ()>);
}

pub async fn check(mut subject: impl Subject) {
    let zk = connect(&subject.address(), 30, None).await.unwrap();
    znodes_have_versions_and_parents(&zk).await;
    a_transaction_is_all_or_nothing(&zk).await;
    a_node_that_comes_and_goes_in_one_step_wakes_those_who_watch_its_folder(&zk).await;
    each_watch_fires_for_its_own_kind_of_change(&zk).await;
    ephemeral_nodes_go_with_the_last_clone_of_their_client(&subject, &zk).await;
    a_watch_tells_what_changed_while_its_client_was_away(&mut subject, &zk).await;
    a_silent_session_expires_and_cannot_be_resumed(&mut subject, &zk).await;
    a_restart_revives_a_session_that_its_client_had_given_up(&mut subject).await;
}

async fn connect(
    address: &str,
    seconds: u64,
    session: Option<SessionInfo>,
) -> Result<Client, Error> {
    let connector =
        Client::connector().with_session_timeout(Duration::from_secs(seconds)).with_fail_eagerly();
    session
        .into_iter()
        .fold(connector, |connector, session| connector.with_session(session))
        .connect(address)
        .await
}

async fn reaches(client: &Client, wanted: SessionState) {
    let mut states = client.state_watcher();
    let mut state = states.state();
    while state != wanted {
        assert!(!state.is_terminated(), "{state:?}, not {wanted:?}");
        state = states.changed().await;
    }
}

async fn znodes_have_versions_and_parents(zk: &Client) {
    assert_eq!(zk.create("/a/b", b"", PERSISTENT).await.unwrap_err(), Error::NoNode);
    zk.mkdir("/a/b", PERSISTENT).await.unwrap();
    zk.mkdir("/a/b", PERSISTENT).await.unwrap();
    let (created, _) = zk.create("/a/c", b"one", PERSISTENT).await.unwrap();
    assert_eq!(zk.create("/a/c", b"", PERSISTENT).await.unwrap_err(), Error::NodeExists);
    assert_eq!((created.version, created.mzxid, created.ephemeral_owner), (0, created.czxid, 0));

    assert_eq!(zk.set_data("/a/c", b"two", Some(1)).await.unwrap_err(), Error::BadVersion);
    // Requests are sent when they are called, and answered in that order.
    let set = zk.set_data("/a/c", b"two", Some(0));
    let read = zk.get_data("/a/c");
    let (data, stat) = read.await.unwrap();
    let set = set.await.unwrap();
    assert_eq!((&data[..], stat), (&b"two"[..], set));
    assert!(stat.version == 1 && stat.czxid == created.czxid && stat.mzxid > created.mzxid);

    let mut children = zk.list_children("/a").await.unwrap();
    children.sort();
    assert_eq!(children, ["b", "c"]);
    assert_eq!(zk.delete("/a", None).await, Err(Error::NotEmpty));
    assert_eq!(zk.delete("/a/c", Some(0)).await, Err(Error::BadVersion));
    let before = zk.check_stat("/a").await.unwrap().unwrap();
    zk.delete("/a/b", None).await.unwrap();
    let after = zk.check_stat("/a").await.unwrap().unwrap();
    assert!((before.num_children, after.num_children) == (2, 1) && after.pzxid > before.pzxid);
    assert_eq!(zk.check_stat("/a/b").await, Ok(None));
    assert_eq!(zk.list_children("/a/b").await, Err(Error::NoNode));

    let mut reader = zk.new_multi_reader();
    reader.add_get_data("/a/b").and(reader.add_get_data("/a/c")).unwrap();
    let results = reader.commit().await.unwrap();
    assert!(
        matches!(&results[..], [MultiReadResult::Error { err: Error::NoNode }, MultiReadResult::Data { data, .. }] if data == b"two")
    );

    // A sequence counts every child that the folder has had.
    assert_eq!(zk.create("/a/s-", b"", SEQUENTIAL).await.unwrap().1.into_i64(), 2);
    assert_eq!(
        zk.create("/a/s-0000000002/x", b"", PERSISTENT).await.unwrap_err(),
        Error::NoChildrenForEphemerals
    );
}

async fn a_transaction_is_all_or_nothing(zk: &Client) {
    for (version, outcome) in [
        (7, Err(MultiWriteError::OperationFailed { index: 1, source: Error::BadVersion })),
        (-1, Ok(())),
    ] {
        let mut transaction = zk.new_multi_writer();
        transaction.add_create("/t", b"", PERSISTENT).unwrap();
        transaction.add_check_version("/t", version).unwrap();
        assert_eq!(transaction.commit().await.map(|_| ()), outcome);
        assert_eq!(zk.check_stat("/t").await.unwrap().is_some(), outcome.is_ok());
    }
}

async fn a_node_that_comes_and_goes_in_one_step_wakes_those_who_watch_its_folder(zk: &Client) {
    let (before, watcher) = zk.list_and_watch_children("/").await.unwrap();
    let mut transaction = zk.new_multi_writer();
    transaction
        .add_create("/brief", b"", EPHEMERAL)
        .and(transaction.add_delete("/brief", None))
        .unwrap();
    transaction.commit().await.unwrap();
    assert_eq!(watcher.changed().await.event_type, EventType::NodeChildrenChanged);
    assert_eq!(zk.list_children("/").await.unwrap().len(), before.len());
}

async fn each_watch_fires_for_its_own_kind_of_change(zk: &Client) {
    let (_, creation) = zk.check_and_watch_stat("/w").await.unwrap();
    assert_eq!(zk.get_and_watch_data("/w").await.unwrap_err(), Error::NoNode);
    zk.create("/w", b"", PERSISTENT).await.unwrap();
    // An event comes before the reply to any request that shows its change.
    assert_eq!(creation.changed().now_or_never().unwrap().event_type, EventType::NodeCreated);

    let (.., data) = zk.get_and_watch_data("/w").await.unwrap();
    let (_, children) = zk.list_and_watch_children("/w").await.unwrap();
    zk.create("/w/child", b"", PERSISTENT).await.unwrap();
    assert_eq!(children.changed().await.event_type, EventType::NodeChildrenChanged);
    zk.delete("/w/child", None).await.unwrap();
    let (_, children) = zk.list_and_watch_children("/w").await.unwrap();
    zk.set_data("/w", b"new", None).await.unwrap();
    assert_eq!(data.changed().await.event_type, EventType::NodeDataChanged);

    let (_, stat) = zk.check_and_watch_stat("/w").await.unwrap();
    zk.delete("/w", None).await.unwrap();
    for watcher in [stat, children] {
        assert_eq!(watcher.changed().await.event_type, EventType::NodeDeleted);
    }
}

async fn ephemeral_nodes_go_with_the_last_clone_of_their_client(
    subject: &impl Subject,
    zk: &Client,
) {
    // Its session would outlast the test.
    let owner = connect(&subject.address(), 60, None).await.unwrap();
    let (created, _) = owner.create("/e", b"", EPHEMERAL).await.unwrap();
    assert_eq!(created.ephemeral_owner, owner.session_id().0);
    assert_eq!(owner.list_ephemerals("/").await.unwrap(), ["/e"]);
    let clone = owner.clone();
    let mut states = owner.state_watcher();
    drop(owner);
    assert!(clone.check_stat("/e").await.unwrap().is_some());

    let (_, watcher) = zk.check_and_watch_stat("/e").await.unwrap();
    drop(clone);
    assert_eq!(states.changed().await, SessionState::Closed);
    assert_eq!(watcher.changed().await.event_type, EventType::NodeDeleted);
}

async fn a_watch_tells_what_changed_while_its_client_was_away(
    subject: &mut impl Subject,
    zk: &Client,
) {
    let away = connect(&subject.proxy_address(), 6, None).await.unwrap();
    away.create("/kept", b"", EPHEMERAL).await.unwrap();
    let (_, children) = away.list_and_watch_children("/a").await.unwrap();
    let (_, later) = away.check_and_watch_stat("/later").await.unwrap();

    subject.silence_proxy(true).await;
    let unanswered = away.check_stat("/").await.unwrap_err();
    assert!(is_transient(&unanswered), "{unanswered}");
    reaches(&away, SessionState::Disconnected).await;
    let queued = away.check_stat("/kept");
    zk.create("/a/news", b"", PERSISTENT).await.unwrap();

    subject.silence_proxy(false).await;
    assert_eq!(children.changed().await.event_type, EventType::NodeChildrenChanged);
    assert_eq!(queued.await.unwrap().unwrap().ephemeral_owner, away.session_id().0);
    zk.create("/later", b"", PERSISTENT).await.unwrap();
    assert_eq!(later.changed().await.event_type, EventType::NodeCreated);
}

async fn a_silent_session_expires_and_cannot_be_resumed(subject: &mut impl Subject, zk: &Client) {
    let away = connect(&subject.proxy_address(), 2, None).await.unwrap();
    away.create("/lost", b"", EPHEMERAL).await.unwrap();
    let (_, own) = away.check_and_watch_stat("/lost").await.unwrap();
    let (_, theirs) = zk.check_and_watch_stat("/lost").await.unwrap();

    subject.silence_proxy(true).await;
    assert_eq!(theirs.changed().await.event_type, EventType::NodeDeleted);
    reaches(&away, SessionState::Expired).await;
    assert_eq!(own.changed().await.event_type, EventType::Session);
    assert_eq!(away.check_stat("/").await, Err(Error::SessionExpired));
    let resumed = connect(&subject.address(), 2, Some(away.into_session())).await;
    assert_eq!(resumed.unwrap_err(), Error::SessionExpired);
}

async fn a_restart_revives_a_session_that_its_client_had_given_up(subject: &mut impl Subject) {
    let address = subject.address();
    let old = connect(&address, 3, None).await.unwrap();
    old.create("/revived", b"", EPHEMERAL).await.unwrap();
    let outage = async {
        reaches(&old, SessionState::Expired).await;
        assert_eq!(connect(&address, 3, None).await.unwrap_err(), Error::NoHosts);
    };
    subject.restart(outage).await;

    let id = old.session_id().0;
    let resumed = connect(&address, 3, Some(old.into_session())).await.unwrap();
    assert_eq!(resumed.check_stat("/revived").await.unwrap().unwrap().ephemeral_owner, id);
}
