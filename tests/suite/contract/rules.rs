//! What zklb relies on of ZooKeeper and of a `zklb_zk::Connection`. The suite checks the real ones against these
//! rules, and the simulation checks its model.

use std::time::Duration;

use futures_util::FutureExt;
use zklb_zk::CreateMode::{Ephemeral, EphemeralSequential, Persistent};
use zklb_zk::Operation::{Check, Create, Delete};
use zklb_zk::{Client, ConnectOptions, Error, Event, MultiError, Session};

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
    a_lost_connection_stays_lost_and_its_session_can_be_resumed(&mut subject, &zk).await;
    a_silent_session_expires_and_cannot_be_resumed(&mut subject, &zk).await;
    a_restart_revives_a_session_that_was_silent_for_longer_than_its_timeout(&mut subject).await;
}

async fn connect(address: &str, seconds: u64, resume: Option<&Session>) -> Result<Client, Error> {
    let options = ConnectOptions::new(address.parse().unwrap(), Duration::from_secs(seconds));
    Client::connect(ConnectOptions { resume: resume.cloned(), ..options }).await
}

async fn znodes_have_versions_and_parents(zk: &Client) {
    assert_eq!(zk.create("/a/b", b"", Persistent).await.unwrap_err(), Error::NoNode);
    zk.mkdir("/a/b").await.unwrap();
    zk.mkdir("/a/b").await.unwrap();
    let (created, _) = zk.create("/a/c", b"one", Persistent).await.unwrap();
    assert_eq!(zk.create("/a/c", b"", Persistent).await.unwrap_err(), Error::NodeExists);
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

    let results = zk.get_many(&["/a/b".into(), "/a/c".into()]).await.unwrap();
    assert_eq!(results, [Err(Error::NoNode), Ok((data, stat))]);

    // A sequence counts every child that the folder has had.
    assert_eq!(zk.create("/a/s-", b"", EphemeralSequential).await.unwrap().1, 2);
    assert_eq!(
        zk.create("/a/s-0000000002/x", b"", Persistent).await.unwrap_err(),
        Error::NoChildrenForEphemerals
    );
}

async fn a_transaction_is_all_or_nothing(zk: &Client) {
    let refusal = MultiError { index: Some(1), cause: Error::NoNode };
    for (checked, outcome) in [("/missing", Err(refusal)), ("/t", Ok(()))] {
        assert_eq!(zk.multi(&[Create("/t", b"", Persistent), Check(checked)]).await, outcome);
        assert_eq!(zk.check_stat("/t").await.unwrap().is_some(), outcome.is_ok());
    }
}

async fn a_node_that_comes_and_goes_in_one_step_wakes_those_who_watch_its_folder(zk: &Client) {
    let (before, watcher) = zk.list_and_watch_children("/").await.unwrap();
    zk.multi(&[Create("/brief", b"", Ephemeral), Delete("/brief")]).await.unwrap();
    assert_eq!(watcher.changed().await, Event::ChildrenChanged);
    assert_eq!(zk.list_children("/").await.unwrap().len(), before.len());
}

async fn each_watch_fires_for_its_own_kind_of_change(zk: &Client) {
    let (_, creation) = zk.check_and_watch_stat("/w").await.unwrap();
    assert_eq!(zk.get_and_watch_data("/w").await.unwrap_err(), Error::NoNode);
    zk.create("/w", b"", Persistent).await.unwrap();
    // An event comes before the reply to any request that shows its change.
    assert_eq!(creation.changed().now_or_never().unwrap(), Event::Created);

    let (.., data) = zk.get_and_watch_data("/w").await.unwrap();
    let (_, children) = zk.list_and_watch_children("/w").await.unwrap();
    zk.create("/w/child", b"", Persistent).await.unwrap();
    assert_eq!(children.changed().await, Event::ChildrenChanged);
    zk.delete("/w/child", None).await.unwrap();
    let (_, children) = zk.list_and_watch_children("/w").await.unwrap();
    zk.set_data("/w", b"new", None).await.unwrap();
    assert_eq!(data.changed().await, Event::DataChanged);

    let (_, stat) = zk.check_and_watch_stat("/w").await.unwrap();
    zk.delete("/w", None).await.unwrap();
    for watcher in [stat, children] {
        assert_eq!(watcher.changed().await, Event::Deleted);
    }
}

async fn ephemeral_nodes_go_with_the_last_clone_of_their_client(
    subject: &impl Subject,
    zk: &Client,
) {
    // Its session would outlast the test.
    let owner = connect(&subject.address(), 60, None).await.unwrap();
    let (created, _) = owner.create("/e", b"", Ephemeral).await.unwrap();
    assert_eq!(created.ephemeral_owner, owner.session().id);
    assert_eq!(owner.list_ephemerals().await.unwrap(), ["/e"]);
    let clone = owner.clone();
    let lost = owner.lost().clone();
    drop(owner);
    assert!(clone.check_stat("/e").await.unwrap().is_some());

    let (_, watcher) = zk.check_and_watch_stat("/e").await.unwrap();
    drop(clone);
    lost.cancelled().await;
    assert_eq!(watcher.changed().await, Event::Deleted);
}

async fn a_lost_connection_stays_lost_and_its_session_can_be_resumed(
    subject: &mut impl Subject,
    zk: &Client,
) {
    let away = connect(&subject.proxy_address(), 6, None).await.unwrap();
    away.create("/kept", b"", Ephemeral).await.unwrap();
    let (_, children) = away.list_and_watch_children("/a").await.unwrap();

    subject.silence_proxy(true).await;
    let unanswered = away.check_stat("/").await.unwrap_err();
    assert!(unanswered.is_transient(), "{unanswered}");
    away.lost().cancelled().await;
    zk.create("/a/news", b"", Persistent).await.unwrap();

    subject.silence_proxy(false).await;
    let resumed = connect(&subject.proxy_address(), 6, Some(away.session())).await.unwrap();
    let id = away.session().id;
    assert_eq!(resumed.check_stat("/kept").await.unwrap().unwrap().ephemeral_owner, id);
    assert_eq!(away.check_stat("/").await, Err(Error::ConnectionLoss));
    // A watch may outlive its client.
    drop(away);
    assert_eq!(children.changed().now_or_never(), None);
}

async fn a_silent_session_expires_and_cannot_be_resumed(subject: &mut impl Subject, zk: &Client) {
    let away = connect(&subject.proxy_address(), 2, None).await.unwrap();
    away.create("/lost", b"", Ephemeral).await.unwrap();
    let (_, theirs) = zk.check_and_watch_stat("/lost").await.unwrap();

    subject.silence_proxy(true).await;
    assert_eq!(theirs.changed().await, Event::Deleted);
    away.lost().cancelled().await;
    let resumed = connect(&subject.address(), 2, Some(away.session())).await;
    assert_eq!(resumed.unwrap_err(), Error::SessionExpired);
}

async fn a_restart_revives_a_session_that_was_silent_for_longer_than_its_timeout(
    subject: &mut impl Subject,
) {
    let address = subject.address();
    // The timeout begins again while the restarted node still loads, so it must outlast a slow start of the JVM.
    let old = connect(&address, 8, None).await.unwrap();
    old.create("/revived", b"", Ephemeral).await.unwrap();
    let outage = async {
        old.lost().cancelled().await;
        tokio::time::sleep(old.session().timeout * 7 / 5).await;
        assert_eq!(connect(&address, 3, None).await.unwrap_err(), Error::Unreachable);
    };
    subject.restart(outage).await;

    let id = old.session().id;
    let resumed = connect(&address, 8, Some(old.session())).await.unwrap();
    assert_eq!(resumed.check_stat("/revived").await.unwrap().unwrap().ephemeral_owner, id);
}
