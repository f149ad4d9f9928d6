//! Streams in every state that a relay can have, and a steady arrival of short ones. The test's own process has both
//! ends of each, and compares every byte.

mod direction;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::interval;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use zklb_localzk::free_port;

pub use self::direction::Pace;
use self::direction::{Direction, pattern};
use crate::wait::{eventually, in_time};

/// The first four bytes of a short connection. A lasting stream begins with its own number.
const SHORT: u32 = u32::MAX;
const OPENED_AT_ONCE: usize = 50;

/// A program, and its clients.
pub struct Traffic {
    /// The program's port on loopback.
    pub port: u16,
    accepted: mpsc::UnboundedReceiver<(u32, TcpStream)>,
    streams: u32,
    /// A counter for each busy direction and for the short connections, which rises as they make progress.
    progress: Vec<Arc<AtomicUsize>>,
    tasks: JoinSet<Result<(), String>>,
    arrivals: Option<(CancellationToken, AbortOnDropHandle<Result<usize, String>>)>,
    finishing: CancellationToken,
    _program: AbortOnDropHandle<()>,
}

impl Traffic {
    /// Starts the program.
    pub fn start() -> Self {
        let port = free_port().unwrap();
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(([127, 0, 0, 1], port).into()).unwrap();
        let listener = socket.listen(4096).unwrap();
        let (lasting, accepted) = mpsc::unbounded_channel();
        let program = tokio::spawn(async move {
            loop {
                tokio::spawn(serve(listener.accept().await.unwrap().0, lasting.clone()));
            }
        });
        Self {
            port,
            accepted,
            streams: 0,
            progress: Vec::new(),
            tasks: JoinSet::new(),
            arrivals: None,
            finishing: CancellationToken::new(),
            _program: AbortOnDropHandle::new(program),
        }
    }

    /// Opens lasting streams through `port`. Each entry has their number, and the paces to and from the program.
    pub async fn open(&mut self, port: u16, mix: &[(usize, Pace, Pace)]) {
        let paces = Vec::from_iter(mix.iter().flat_map(|&(n, up, down)| vec![(up, down); n]));
        let mut directions = Vec::new();
        for paces in paces.chunks(OPENED_AT_ONCE) {
            let pairs = in_time("streams to open", self.connect(port, paces.len())).await;
            for ((client, program), &(up, down)) in pairs.into_iter().zip(paces) {
                let client = client.into_split();
                let program = program.into_split();
                let number = self.streams;
                let name = |way| format!("stream {number} ({up:?}, {down:?}), {way} the program");
                directions.push(Direction::new(name("to"), up, client.1, program.0));
                directions.push(Direction::new(name("from"), down, program.1, client.0));
                self.streams += 1;
            }
        }
        in_time("streams to begin", join_all(directions.iter_mut().map(Direction::begin))).await;
        for direction in directions {
            self.progress.extend(direction.progress());
            self.tasks.spawn(direction.run(self.finishing.clone()));
        }
    }

    /// The client's end and the program's end of `count` new streams.
    async fn connect(&mut self, port: u16, count: usize) -> Vec<(TcpStream, TcpStream)> {
        let mut clients = Vec::new();
        let mut programs = Vec::new();
        for number in 0..count as u32 {
            let mut client = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
            client.write_u32(number).await.unwrap();
            clients.push(client);
        }
        while programs.len() < count {
            programs.push(self.accepted.recv().await.unwrap());
        }
        programs.sort_by_key(|(number, _)| *number);
        clients.into_iter().zip(programs.into_iter().map(|(_, stream)| stream)).collect()
    }

    /// How many lasting streams there are.
    pub fn streams(&self) -> u32 {
        self.streams
    }

    /// Makes `rate` short connections a second to `port`. None waits for an earlier one.
    pub fn start_arrivals(&mut self, port: u16, rate: u32) {
        let stop = CancellationToken::new();
        let done = Arc::<AtomicUsize>::default();
        self.progress.push(done.clone());
        let task = tokio::spawn(arrive(port, rate, done, stop.clone()));
        self.arrivals = Some((stop, AbortOnDropHandle::new(task)));
    }

    /// Lets the short connections end. Checks that none has failed, and returns their number.
    pub async fn stop_arrivals(&mut self) -> usize {
        let (stop, task) = self.arrivals.take().unwrap();
        stop.cancel();
        let count = in_time("the short connections to end", task).await.unwrap().unwrap();
        // This drops the counter of the short connections, which has no other owner now.
        self.progress.retain(|progress| Arc::strong_count(progress) > 1);
        count
    }

    /// Waits until each busy stream has carried more bytes and another short connection has ended well.
    pub async fn flows(&mut self, when: &str) {
        let before = Vec::from_iter(self.progress.iter().map(|progress| progress.load(Relaxed)));
        eventually(&format!("the traffic to flow {when}"), async || {
            while let Some(outcome) = self.tasks.try_join_next() {
                outcome.unwrap().unwrap_or_else(|error| panic!("{when}: {error}"));
            }
            if let Some((_, task)) = self.arrivals.take_if(|(_, task)| task.is_finished()) {
                panic!("{when}: {:?}", task.await.unwrap());
            }
            self.progress.iter().zip(&before).all(|(now, before)| now.load(Relaxed) > *before)
        })
        .await;
    }

    /// Ends every stream in order, and checks that each end has received just what the other sent.
    pub async fn finish(&mut self) {
        if self.arrivals.is_some() {
            self.stop_arrivals().await;
        }
        self.finishing.cancel();
        while let Some(outcome) = in_time("the streams to end", self.tasks.join_next()).await {
            outcome.unwrap().unwrap();
        }
    }
}

async fn serve(
    mut stream: TcpStream,
    lasting: mpsc::UnboundedSender<(u32, TcpStream)>,
) -> io::Result<()> {
    match stream.read_u32().await? {
        SHORT => {
            let mut request = Vec::new();
            stream.read_to_end(&mut request).await?;
            stream.write_all(&request).await
        }
        number => lasting.send((number, stream)).map_err(io::Error::other),
    }
}

async fn arrive(
    port: u16,
    rate: u32,
    done: Arc<AtomicUsize>,
    stop: CancellationToken,
) -> Result<usize, String> {
    let mut ticks = interval(Duration::from_secs(1) / rate);
    let mut connections = JoinSet::new();
    while !(stop.is_cancelled() && connections.is_empty()) {
        tokio::select! {
            _ = ticks.tick() => if !stop.is_cancelled() {
                connections.spawn(echo_once(port));
            },
            Some(outcome) = connections.join_next() => {
                outcome.unwrap().map_err(|error| format!("a short connection: {error}"))?;
                done.fetch_add(1, Relaxed);
            }
        }
    }
    Ok(done.load(Relaxed))
}

async fn echo_once(port: u16) -> io::Result<()> {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).await?;
    let request = pattern(fastrand::usize(..1 << 20), 100);
    let mut reply = Vec::new();
    stream.write_all(&[&SHORT.to_be_bytes(), request].concat()).await?;
    stream.shutdown().await?;
    stream.read_to_end(&mut reply).await?;
    if reply != request {
        return Err(io::Error::other(format!("a wrong echo, of {} bytes", reply.len())));
    }
    Ok(())
}
