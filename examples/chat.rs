//! Chat rooms, to show pushes and the state with which a session finds its room again after a move or
//! a crash. Members hear those on the same server; a real chat would relay between its servers.
//!
//! ```text
//! cargo run --bin chat -- serve
//! cargo run --bin chat -- join ROOM NAME
//! ```

use std::collections::HashMap;
use std::env;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, BufReader, stdin};
use zklb_client::{Client, Event, Events, Service};
use zklb_server::{Bytes, Failure, Handler, Rejection, Request, Server, Session, stop_signal};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let zk = env::var("ZKLB_ZK").unwrap_or("127.0.0.1:2181".into());
    let service = Service::new(&zk, "chat")?;
    match env::args().skip(1).collect::<Vec<_>>().as_slice() {
        [mode] if mode == "serve" => serve(service).await,
        [mode, room, name] if mode == "join" => join(service, room, name).await,
        _ => anyhow::bail!("usage: chat serve | chat join ROOM NAME"),
    }
}

#[derive(Default)]
struct Rooms(Mutex<HashMap<String, Vec<Session>>>);

impl Rooms {
    fn broadcast(&self, room: &str, line: String) {
        // All members share these bytes. A member who has left, or is far behind, is dropped from the room.
        let line = Bytes::from(line);
        let mut rooms = self.0.lock();
        if let Some(members) = rooms.get_mut(room) {
            members.retain(|member| member.try_push(line.clone()).is_ok());
        }
    }

    fn leave(&self, room: &str, session: &Session) {
        let mut rooms = self.0.lock();
        let members = rooms.entry(room.into()).or_default();
        members.retain(|member| member.peer() != session.peer());
        if members.is_empty() {
            rooms.remove(room);
        }
    }
}

/// One session's handler.
struct Member {
    rooms: Arc<Rooms>,
    session: Session,
    room_and_name: Option<(String, String)>,
}

impl Member {
    fn new(rooms: Arc<Rooms>, session: Session) -> Self {
        let mut member = Self { rooms, session: session.clone(), room_and_name: None };
        // The state is the request that joined, so a client gains nothing by forging it.
        if let Some(state) = session.state_from_client() {
            let _ = member.apply(state);
        }
        member
    }

    fn apply(&mut self, request: &Bytes) -> Result<(), Failure> {
        // Control characters are removed, so that no member can send escape sequences to the terminals of the others.
        let text = String::from_utf8_lossy(request).replace(char::is_control, " ");
        match (text.split_once(' '), &self.room_and_name) {
            (Some(("join", rest)), None) => {
                let (room, name) =
                    rest.split_once(' ').ok_or(Rejection::bad_request("join ROOM NAME"))?;
                self.session.leave_state(request.clone())?;
                self.rooms.0.lock().entry(room.into()).or_default().push(self.session.clone());
                self.rooms.broadcast(room, format!("* {name} joined {room}"));
                self.room_and_name = Some((room.into(), name.into()));
            }
            (Some(("join", _)), Some(_)) => {}
            (Some(("say", line)), Some((room, name))) => {
                self.rooms.broadcast(room, format!("{name}: {line}"));
            }
            _ => return Err(Rejection::bad_request("join first, then say something").into()),
        }
        Ok(())
    }
}

impl Handler for Member {
    async fn handle(&mut self, request: Request) -> Result<Bytes, Failure> {
        self.apply(request.payload()).map(|()| Bytes::new())
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if let Some((room, name)) = &self.room_and_name {
            self.rooms.leave(room, &self.session);
            self.rooms.broadcast(room, format!("* {name} left"));
        }
    }
}

async fn serve(service: Service) -> anyhow::Result<()> {
    let server = Server::builder().register(service).bind(0).await?;
    println!("serving on {}", server.local_addr());
    let rooms = Arc::<Rooms>::default();
    server.serve(move |session| Member::new(rooms.clone(), session), stop_signal()?).await;
    Ok(())
}

async fn join(service: Service, room: &str, name: &str) -> anyhow::Result<()> {
    let (session, events) = Client::new(service).connect_with_events().await?;
    session.call(zklb_client::Request::idempotent(format!("join {room} {name}"))).await?;
    tokio::select! {
        biased;
        () = listen(events) => Ok(()),
        outcome = talk(&session) => outcome,
    }
}

async fn listen(mut events: Events) {
    while let Some(event) = events.recv().await {
        match event {
            Event::Push(line) => println!("{}", String::from_utf8_lossy(&line)),
            Event::Moved { to, .. } | Event::Resumed { to, .. } => eprintln!("now on {to}"),
            _ => {}
        }
    }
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
