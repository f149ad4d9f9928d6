//! The snippets of the guide to Python, as they are written.

use zklb_testkit::{Host, Process, PythonModule, Signal, eventually_eq};

use super::guide::Guide;
use super::quick_starts::{listen, on_two_hosts, register};

/// Calls the guide's gRPC server through the listener until its input ends, and fails with any call.
const CALLER: &str = "
import grpc, select, sys
say = grpc.insecure_channel('127.0.0.1:7000').unary_unary('/Echo/Say')
while not select.select([sys.stdin], [], [], 0.01)[0]:
    print(say(b'hello', timeout=30))
";

#[tokio::test]
async fn the_guide_to_python() {
    on_two_hosts(async |_, cluster, first, second| {
        let (guide, module) = (Guide::open("docs/guides/python.md"), PythonModule::default());
        let python = |host: &Host, code: &str| {
            let mut python = module.python();
            Process::spawn(&mut host.enter(python.env("ZKLB_ZK", Host::ZK).args(["-c", code])))
        };
        let snippet = |host, text| python(host, guide.block("python", text));
        let output_of = async |text| {
            let mut process = snippet(second, text);
            assert!(process.exit().await.success());
            process.stdout()
        };

        assert!(output_of("locks.mutex").await.starts_with("rebuilding the index with the token "));
        let leader = snippet(first, "campaign");
        leader.prints("leading in term").await;
        let successor = snippet(second, "campaign");
        cluster.has_children("/elections/scheduler", 2).await;
        leader.signal(Signal::INT);
        successor.prints("leading in term").await;

        let _redis = first.redis(6379, "--protected-mode no").await;
        let _observer = register(first, "work-server --service redis --observe 0.0.0.0:6379").await;
        assert_eq!(output_of("Connector").await, "b'+PONG\\r\\n'\n");

        let _echo = register(first, "work-server").await;
        assert_eq!(output_of("session.call").await, "b'add 5'\nb'get'\nb'export'\n");

        let mut old = snippet(first, "zklb.register");
        let listener = guide.text.split('`').find(|it| it.starts_with("client-runner")).unwrap();
        let _listener = listen(second, listener).await;
        let states = async || {
            let status = second.try_run("zklb status --service api").await.unwrap_or_default();
            status.matches(" up, observed").count()
        };
        eventually_eq("the servers that are up", 1, states).await;
        let mut caller = python(second, CALLER);
        caller.prints("hello").await;
        let _new = snippet(second, "zklb.register");
        eventually_eq("the servers that are up", 2, states).await;
        old.signal(Signal::TERM);
        assert!(old.exit().await.success());
        let calls = caller.stdout().len();
        eventually_eq("more calls", true, async || caller.stdout().len() > calls + 100).await;
        assert!(caller.exit().await.success());
    })
    .await;
}
