//! Stock tonic channels with no retries, in a process of their own. They call as `tests/grpc/client.py` does.
#![allow(clippy::print_stdout)]

use std::collections::HashSet;
use std::io;
use std::process::exit;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{Stream, StreamExt, stream};
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status, Streaming};
use tonic_prost::ProstCodec;

const PAUSE: Duration = Duration::from_millis(500);

static STOPPING: AtomicBool = AtomicBool::new(false);
static SUCCEEDED: AtomicU32 = AtomicU32::new(0);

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
    let mut grpc = ready(channel).await?;
    let method = method.parse().unwrap();
    Ok(grpc.unary(Request::new(request), method, ProstCodec::default()).await?.into_inner())
}

/// Begins a call that has each of `requests` answered.
pub async fn streaming_call(
    channel: &Channel,
    requests: impl Stream<Item = String> + Send + 'static,
) -> Result<Streaming<String>, Status> {
    let method = "/test.Where/Stream".parse().unwrap();
    let mut grpc = ready(channel).await?;
    Ok(grpc.streaming(Request::new(requests), method, ProstCodec::default()).await?.into_inner())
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
        let requests = message().chain(pause()).chain(message()).chain(pause());
        let mut replies = streaming_call(&self.channel, requests).await?;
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

/// Reports as [`Clients`](super::Clients) expects, and exits once its input has ended and its calls have finished. If
/// `calls` is `mixed` a streaming call is always open beside the unary ones.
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
