//! One service on ZooKeeper's model, with its servers.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use futures_util::future::BoxFuture;
use serde_json::Value;
use tokio_util::sync::CancellationToken;
use zklb_registry::{Registry, Store};
use zklb_server::{
    Address, Builder, Bytes, Concurrent, Failure, Handler, Request, Server, Service, Session,
};

use crate::host::Host;
use crate::wait::{eventually, eventually_eq};
use crate::world::World;
use crate::zookeeper::Server as ZooKeeper;

pub struct Cluster {
    pub world: World,
    /// ZooKeeper's host.
    pub zk: Host,
    /// What ZooKeeper holds.
    pub model: ZooKeeper,
    hosts: Cell<usize>,
}

impl Cluster {
    pub const FOLDER: &str = "/services/work";
    pub const PORT: u16 = 18080;

    pub fn start(world: World) -> Self {
        let cluster = Self {
            zk: world.host("zookeeper"),
            world,
            model: ZooKeeper::default(),
            hosts: 0.into(),
        };
        cluster.restart_zookeeper();
        cluster
    }

    /// Starts ZooKeeper again, with the data and the sessions that it had.
    pub fn restart_zookeeper(&self) {
        self.zk.start(self.model.clone().run());
    }

    pub fn connect_string(&self) -> String {
        format!("{}:{}", self.zk.ip, ZooKeeper::PORT)
    }

    pub fn service(&self) -> Service {
        Service::new(&self.connect_string(), "work").unwrap()
    }

    /// The settings of a server that registers.
    pub fn settings(&self) -> Builder {
        Server::builder().register(self.service())
    }

    /// A new host, named by `kind` and a number.
    pub fn host(&self, kind: &str) -> Host {
        self.world.host(&format!("{kind}-{}", self.hosts.replace(self.hosts.get() + 1)))
    }

    /// Starts a stateless echo server, and waits until it has registered.
    pub async fn server(&self, settings: Builder) -> SimServer {
        let server = self.serve(settings.stateless(true), |_| {
            |request: Request| async { Ok(request.into_payload()) }
        });
        eventually("its record", || !self.published(&server).is_empty()).await;
        server
    }

    /// Starts `count` echo servers, and waits until they have registered.
    pub async fn servers(&self, count: usize, settings: Builder) -> Vec<SimServer> {
        futures_util::future::join_all((0..count).map(|_| self.server(settings.clone()))).await
    }

    /// Starts a server with a handler of the script's choosing, and waits for nothing.
    pub fn serve<H: Handler>(
        &self,
        settings: Builder,
        new_handler: impl Fn(Session) -> H + Send + Sync + 'static,
    ) -> SimServer {
        SimServer::start(self.host("server"), settings, new_handler)
    }

    /// The count in each record that has the address of `host`.
    pub fn published(&self, host: &Host) -> Vec<u32> {
        let records = self.model.peek_children(Self::FOLDER);
        let records = records.iter().map(|data| serde_json::from_slice::<Value>(data).unwrap());
        let own = records.filter(|record| record["address"] == host.ip.to_string());
        own.map(|record| record["zklb"]["connections"].as_u64().unwrap_or(0) as u32).collect()
    }

    /// Waits until the counts of `servers` add up to `total` and are published, and returns them.
    pub async fn settles(&self, servers: &[SimServer], total: u32) -> Vec<u32> {
        let is_published = |server: &SimServer| self.published(server) == [server.count()];
        let state = || (counts(servers).iter().sum(), servers.iter().all(is_published));
        eventually_eq("(the total, whether it is published)", (total, true), state).await;
        counts(servers)
    }

    /// Changes a live setting as `zklb config set` does, for one server or for all.
    pub async fn set(&self, server: Option<&SimServer>, key: &str, value: &str) {
        self.try_to_set(server, key, value).await.unwrap();
    }

    /// Like [`Self::set`], for when ZooKeeper may be away.
    pub async fn try_to_set(
        &self,
        server: Option<&SimServer>,
        key: &str,
        value: &str,
    ) -> Result<(), zklb_registry::Error> {
        let registry = Registry::open(self.service());
        let server = server.map(SimServer::address);
        let edited = Store::new(&registry)
            .edit(|draft| draft.set(server.as_ref(), key.parse()?, value))
            .await;
        registry.close().await;
        edited.map(drop)
    }
}

type Launch = Box<dyn Fn(&Host, CancellationToken)>;

/// A host with a [`Server`] on it.
pub struct SimServer {
    host: Host,
    launch: Launch,
    stop: RefCell<CancellationToken>,
    /// Each handler holds a clone of this, so the number of clones tells the number of sessions.
    handlers: Arc<()>,
}

impl SimServer {
    pub fn start<H: Handler>(
        host: Host,
        settings: Builder,
        new_handler: impl Fn(Session) -> H + Send + Sync + 'static,
    ) -> Self {
        Self::ordered(host, settings, Box::new(move |session| Box::new(new_handler(session))))
    }

    /// Like [`Self::start`], with up to `limit` requests of a session at once.
    pub fn concurrent<H: Handler + Clone>(
        host: Host,
        settings: Builder,
        limit: usize,
        new_handler: impl Fn(Session) -> H + Send + Sync + 'static,
    ) -> Self {
        let new_handler = move |session| -> Fork {
            let handler = Mutex::new(new_handler(session));
            Arc::new(move || Box::new(handler.lock().unwrap().clone()))
        };
        Self::forking(host, settings, limit, Box::new(new_handler))
    }

    fn ordered(host: Host, settings: Builder, new_handler: Factory<Box<dyn AnyHandler>>) -> Self {
        Self::counting(host, settings, move |session, _alive| Counted {
            handler: new_handler(session),
            _alive,
        })
    }

    fn forking(host: Host, settings: Builder, limit: usize, new_handler: Factory<Fork>) -> Self {
        Self::counting(host, settings, move |session, alive| {
            // All the handlers of one concurrent session count as one.
            let shared = Arc::new((new_handler(session), alive));
            let handle = move |request| {
                let mut handler = shared.0();
                async move { handler.handle_boxed(request).await }
            };
            Concurrent::new(handle, limit)
        })
    }

    fn counting<H: Handler>(
        host: Host,
        settings: Builder,
        new_handler: impl Fn(Session, Alive) -> H + Send + Sync + 'static,
    ) -> Self {
        let handlers = Arc::new(());
        let new_handler = Arc::new(new_handler);
        let alive = Arc::downgrade(&handlers);
        let serve = move |server: Server, stop: CancellationToken| {
            let (new_handler, alive) = (new_handler.clone(), alive.clone());
            server
                .serve(move |session| new_handler(session, alive.upgrade()), stop.cancelled_owned())
        };
        Self { handlers, ..Self::running(host, settings, serve) }
    }

    /// A server that is run by `serve` once it listens. Its sessions are not [counted](Self::count).
    pub fn running<Serving: Future<Output = ()> + 'static>(
        host: Host,
        settings: Builder,
        serve: impl Fn(Server, CancellationToken) -> Serving + 'static,
    ) -> Self {
        let serve = Rc::new(serve);
        let launch = move |host: &Host, stop: CancellationToken| {
            let (settings, serve) =
                (settings.clone().advertise(host.ip.into(), None), serve.clone());
            host.start(
                async move { serve(settings.bind(Cluster::PORT).await.unwrap(), stop).await },
            );
        };
        let handlers = Arc::default();
        let server = Self { host, launch: Box::new(launch), stop: RefCell::default(), handlers };
        server.restart();
        server
    }

    /// Starts a new process in place of any other.
    pub fn restart(&self) {
        self.stop.take();
        (self.launch)(&self.host, self.stop.borrow().clone());
    }

    /// Stops the server gracefully, as SIGTERM would.
    pub fn stop(&self) {
        self.stop.borrow().cancel();
    }

    pub async fn exit(&self) {
        eventually("the server to exit", || !self.is_running()).await;
    }

    pub fn address(&self) -> Address {
        SocketAddr::new(self.ip, Cluster::PORT).into()
    }

    /// The number of the server's sessions. It is counted here, so that it does not rely on the server's own counter.
    pub fn count(&self) -> u32 {
        Arc::strong_count(&self.handlers) as u32 - 1
    }

    pub async fn holds(&self, count: u32) {
        eventually_eq("a server's count", count, || self.count()).await;
    }
}

impl Deref for SimServer {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

/// A handler that is counted among its server's sessions for as long as it lives.
type Alive = Option<Arc<()>>;
type Factory<T> = Box<dyn Fn(Session) -> T + Send + Sync>;
/// Makes the handler for one request of a concurrent session.
type Fork = Arc<dyn Fn() -> Box<dyn AnyHandler> + Send + Sync>;

/// Hides a handler's type, so that the server is not compiled and optimised again for each scenario.
trait AnyHandler: Send {
    fn handle_boxed(&mut self, request: Request) -> BoxFuture<'_, Result<Bytes, Failure>>;
}

impl<H: Handler> AnyHandler for H {
    fn handle_boxed(&mut self, request: Request) -> BoxFuture<'_, Result<Bytes, Failure>> {
        Box::pin(self.handle(request))
    }
}

struct Counted {
    handler: Box<dyn AnyHandler>,
    _alive: Alive,
}

impl Handler for Counted {
    fn handle(&mut self, request: Request) -> impl Future<Output = Result<Bytes, Failure>> + Send {
        self.handler.handle_boxed(request)
    }
}

pub fn counts(servers: &[SimServer]) -> Vec<u32> {
    servers.iter().map(SimServer::count).collect()
}

/// The highest of `counts` minus the lowest.
pub fn spread(counts: &[u32]) -> u32 {
    counts.iter().max().unwrap() - counts.iter().min().unwrap()
}
