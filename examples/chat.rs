//! A chat room on each server, to show pushes, per-session state, and rejoining after a failover.
//! Members hear those on the same server; a real chat would relay between its servers.
//!
//! ```text
//! cargo run --bin chat -- serve
//! cargo run --bin chat -- join NAME
//! ```

use std::env;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, BufReader, stdin};
use zklb_client::{Client, Event, Events, Service};
use zklb_server::{Bytes, Failure, Handler, Request, Server, Session, stop_signal};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let zk = env::var("ZKLB_ZK").unwrap_or("127.0.0.1:2181".into());
    let service = Service::new(&zk, "chat")?;
    match env::args().skip(1).collect::<Vec<_>>().as_slice() {
        [mode] if mode == "serve" => serve(service).await,
        [mode, name] if mode == "join" => join(service, name).await,
        _ => anyhow::bail!("usage: chat serve | chat join NAME"),
    }
}

#[derive(Default)]
struct Room(Mutex<Vec<Session>>);

impl Room {
    fn broadcast(&self, line: String) {
        // All members share these bytes. One who has left, or is far behind, is dropped.
        let line = Bytes::from(line);
        self.0.lock().retain(|member| member.try_push(line.clone()).is_ok());
    }
}

/// One session's handler.
struct Member {
    room: Arc<Room>,
    session: Session,
    name: Option<String>,
}

impl Handler for Member {
    async fn handle(&mut self, request: Request) -> Result<Bytes, Failure> {
        // What one member types must not steer the terminals of the others.
        let text = str::from_utf8(request.payload())?.replace(char::is_control, " ");
        match (text.split_once(' '), &self.name) {
            (Some(("join", name)), None) => {
                self.room.0.lock().push(self.session.clone());
                self.room.broadcast(format!("* {name} joined"));
                self.name = Some(name.into());
            }
            (Some(("join", _)), Some(_)) => {}
            (Some(("say", line)), Some(name)) => self.room.broadcast(format!("{name}: {line}")),
            _ => return Err("join first, then say something".into()),
        }
        Ok(Bytes::new())
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if let Some(name) = &self.name {
            self.room.broadcast(format!("* {name} left"));
        }
    }
}

async fn serve(service: Service) -> anyhow::Result<()> {
    let server = Server::builder().register(service).bind(0).await?;
    println!("serving on {}", server.local_addr());
    let room = Arc::<Room>::default();
    let member = move |session| Member { room: room.clone(), session, name: None };
    server.serve(member, stop_signal()?).await;
    Ok(())
}

async fn join(service: Service, name: &str) -> anyhow::Result<()> {
    let (session, events) = Client::new(service).connect_with_events().await?;
    let join = zklb_client::Request::idempotent(format!("join {name}"));
    session.call(join.clone()).await?;
    tokio::select! {
        biased;
        outcome = listen(&session, events, join) => outcome,
        outcome = talk(&session) => outcome,
    }
}

async fn listen(
    session: &zklb_client::Session,
    mut events: Events,
    join: zklb_client::Request,
) -> anyhow::Result<()> {
    while let Some(event) = events.recv().await {
        match event {
            Event::Push(line) => println!("{}", String::from_utf8_lossy(&line)),
            // The new server has never heard of us.
            Event::Resumed { .. } => drop(session.call(join.clone()).await?),
            _ => {}
        }
    }
    Ok(())
}

async fn talk(session: &zklb_client::Session) -> anyhow::Result<()> {
    let mut lines = BufReader::new(stdin()).lines();
    while let Some(line) = lines.next_line().await? {
        if let Err(error) = session.call(format!("say {line}")).await {
            eprintln!("{error}");
        }
    }
    Ok(())
}
