//! What travels beside a payload, and payloads that have types.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use zklb_client::{CallError, Client, Method, Request};
use zklb_server::{Server, Typed};
use zklb_testkit::{Cluster, Process, TestServer};

#[tokio::test]
async fn metadata_reaches_the_handler_within_its_limits_and_tells_the_calls_of_a_scope_apart() {
    let list = |request: zklb_server::Request| {
        let all =
            String::from_iter(request.all_metadata().map(|(key, value)| format!("{key}={value};")));
        async move { Ok(format!("{all} {:?}", request.metadata("lang")).into()) }
    };
    let server = TestServer::with(Server::builder().max_frame(8192), move |_| list).await;
    let session = Client::new(vec![server.address.clone()]).connect().await.unwrap();
    let request = Request::idempotent("").metadata("lang", "en").metadata("user", "Zoë");
    let scope = session.scope();
    assert_eq!(scope.call(request.clone()).await.unwrap(), r#"lang=en;user=Zoë; Some("en")"#);
    assert_eq!(
        scope.call(request.metadata("lang", "fr")).await.unwrap(),
        r#"user=Zoë;lang=fr; Some("fr")"#
    );

    let too_much = Some("its metadata is over the limit of 4096 bytes");
    let too_large = Some("its 8193 bytes are over the server's limit of 8192");
    for (payload, value, cause) in [
        (0, 4091, None),
        (0, 4092, too_much),
        (0, 70_000, too_much),
        (8185, 0, None),
        (8186, 0, too_large),
    ] {
        let request = Request::new(vec![0; payload]).metadata("k", &"v".repeat(value));
        let error = session.call(request).await.err().map(|error| error.to_string());
        assert_eq!(error.as_deref().and_then(|error| error.rsplit(": ").next()), cause);
    }
}

#[derive(Serialize, Deserialize)]
struct Sum(Vec<i32>);

impl Method for Sum {
    type Reply = i32;
}

/// Has the shape of a [`Sum`], and expects another reply.
#[derive(Serialize, Deserialize)]
struct Spell(Vec<i32>);

impl Method for Spell {
    type Reply = String;
}

/// JSON has no such keys.
#[derive(Serialize, Deserialize)]
struct Grid(HashMap<(u8, u8), u8>);

impl Method for Grid {
    type Reply = ();
}

#[tokio::test]
async fn a_typed_call_gets_its_reply_or_an_error_that_tells_whether_it_has_run() {
    let server =
        TestServer::start(|_| Typed::new(|Sum(terms), _| async move { Ok(terms.iter().sum()) }))
            .await;
    let session = Client::new(vec![server.address.clone()]).connect().await.unwrap();
    assert_eq!(session.invoke(&Sum(vec![1, 2, 3])).await, Ok(6));
    assert_eq!(session.call("[4, 5]").await.unwrap(), "9");

    let mistyped = session.invoke(&Spell(vec![1])).await.unwrap_err();
    assert!(matches!(mistyped, CallError::BadReply(_)) && mistyped.may_have_run());
    assert!(matches!(session.invoke(&Grid([].into())).await, Err(CallError::BadRequest(_))));
    let unsent = session.invoke(&Grid([((1, 1), 1)].into())).await.unwrap_err();
    assert!(matches!(unsent, CallError::Unencodable(_)) && !unsent.may_have_run());
}

#[tokio::test]
async fn the_trace_example_keeps_one_trace_id_through_the_spans_of_every_hop() {
    let cluster = Cluster::chrooted().await;
    let server = Process::spawn(&mut cluster.command("trace", "serve"));
    let mut client = Process::spawn(&mut cluster.command("trace", "ask sesame"));
    assert!(client.exit().await.success());
    let said = client.stdout();
    let own = |line: &str| line.rsplit_once("own=").unwrap().1[..55].to_owned();
    assert!(said.contains("counted [3, 2, 1, 0]"), "{said}");

    server.prints("counting 0").await;
    let mut parent = own(&said);
    let call = said.lines().find(|line| line.contains("ask:call{session=")).unwrap();
    assert!(call.contains(&format!("traceparent={parent:?} id=1}}")), "{call}");
    for line in server.stdout().lines().filter(|line| line.contains("counting")) {
        assert!(
            line.contains("request{session=") && line.contains(&format!("traceparent={parent:?}")),
            "{line}"
        );
        assert!(own(line)[..35] == parent[..35] && own(line) != parent);
        parent = own(line);
    }
    let mut intruder = Process::spawn(&mut cluster.command("trace", "ask please"));
    assert!(!intruder.exit().await.success() && intruder.stderr().contains("wrong password"));
}
