//! Stock tonic channels with no retries, in a process of their own. They call as `tests/grpc/client.py` does.

use std::collections::HashSet;
use std::process::{Command, exit};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;
use std::{env, io};

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status};
use tonic_prost::ProstCodec;
use zklb_testkit::stock::Clients;

/// The first argument that makes the benchmark's binary this client.
pub const ROLE: &str = "tonic-client";
const PAUSE: Duration = Duration::from_millis(500);

static STOPPING: AtomicBool = AtomicBool::new(false);
static SUCCEEDED: AtomicU32 = AtomicU32::new(0);

/// Channels that make unary calls, and always have a streaming call open.
pub fn mixed(port: u16, count: u32) -> Clients {
    start(port, count, "mixed")
}

/// Channels that make only unary calls.
pub fn unary(port: u16, count: u32) -> Clients {
    start(port, count, "unary")
}

fn start(port: u16, count: u32, calls: &str) -> Clients {
    let mut command = Command::new(env::current_exe().unwrap());
    command.arg(ROLE);
    Clients::start(command, port, count, &[calls])
}

/// A channel to `port` of loopback, which connects at its first call.
pub fn channel(port: u16) -> Channel {
    Endpoint::try_from(format!("http://127.0.0.1:{port}")).unwrap().connect_lazy()
}

async fn ready(channel: &Channel) -> Result<Grpc<Channel>, Status> {
    let mut grpc = Grpc::new(channel.clone());
    grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
    Ok(grpc)
}

/// Makes one unary call.
pub async fn call(channel: &Channel, method: &str, request: String) -> Result<String, Status> {
    let (mut grpc, method) = (ready(channel).await?, method.parse().unwrap());
    Ok(grpc.unary(Request::new(request), method, ProstCodec::default()).await?.into_inner())
}

struct Client {
    number: u32,
    channel: Channel,
    connections: Mutex<HashSet<String>>,
}

impl Client {
    fn note(&self, connection: String) {
        if self.connections.lock().unwrap().insert(connection.clone()) {
            println!("connected {} {}", self.number, connection.split(' ').next().unwrap());
        }
    }

    async fn unary(&self) -> Result<(), Status> {
        self.note(call(&self.channel, "/test.Where/Unary", String::new()).await?);
        sleep(PAUSE).await;
        Ok(())
    }

    async fn stream(&self) -> Result<(), Status> {
        let message = || stream::iter([String::new()]);
        let pause = || stream::once(sleep(PAUSE)).filter_map(async |()| None);
        let requests = Request::new(message().chain(pause()).chain(message()).chain(pause()));
        let (mut grpc, method) = (ready(&self.channel).await?, "/test.Where/Stream");
        let call = grpc.streaming(requests, method.parse().unwrap(), ProstCodec::default());
        let mut replies = call.await?.into_inner();
        while let Some(reply) = replies.message().await? {
            self.note(reply);
        }
        Ok(())
    }

    async fn repeat(&self, call: impl AsyncFn(&Self) -> Result<(), Status>) {
        sleep(PAUSE.mul_f64(fastrand::f64())).await;
        while !STOPPING.load(Relaxed) {
            match call(self).await {
                Ok(()) => _ = SUCCEEDED.fetch_add(1, Relaxed),
                Err(status) => {
                    println!("failed {} {status:?}", self.number);
                    sleep(PAUSE).await;
                }
            }
        }
    }
}

/// Reports as [`Clients`] expects, and exits once its input has ended and its calls have finished.
pub async fn run(port: u16, count: u32, calls: &str) -> ! {
    spawn_blocking(|| {
        io::read_to_string(io::stdin()).unwrap();
        STOPPING.store(true, Relaxed);
    });
    let one = async |number| {
        let client = Client { number, channel: channel(port), connections: Mutex::default() };
        if calls == "mixed" {
            tokio::join!(client.repeat(Client::unary), client.repeat(Client::stream));
        } else {
            client.repeat(Client::unary).await;
        }
    };
    join_all((0..count).map(one)).await;
    println!("succeeded {}", SUCCEEDED.load(Relaxed));
    exit(0)
}
