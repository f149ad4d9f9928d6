//! The programs in `examples/`, run as their headers say.

use zklb_testkit::{Cluster, Process};

#[tokio::test]
async fn echo_echoes() {
    let cluster = Cluster::start(1).await;
    let _server = Process::spawn(&mut cluster.command("echo", "serve"));
    let mut client = Process::spawn(&mut cluster.command("echo", "say hello there"));
    assert!(client.exit().await.success());
    assert_eq!(client.stdout(), "hello there\n");
}

#[tokio::test]
async fn chat_pushes_to_the_room_and_rejoins_after_a_crash() {
    let cluster = Cluster::start(1).await;
    let chat = |arguments| Process::spawn(&mut cluster.command("chat", arguments));
    let first_server = chat("serve");
    let one = chat("join one");
    one.prints("* one joined").await;
    let mut two = chat("join two");
    two.write("hello\n");
    one.prints("two: hello").await;

    let _second_server = chat("serve");
    drop(first_server);
    for (member, joined) in [(&one, "* one joined"), (&two, "* two joined")] {
        zklb_testkit::eventually_eq("a rejoin", 2, async || {
            member.stdout().matches(joined).count()
        })
        .await;
    }
    two.write("still here\n");
    one.prints("two: still here").await;
    assert!(two.exit().await.success());
    one.prints("* two left").await;
}
