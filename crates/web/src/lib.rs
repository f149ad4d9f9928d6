//! zklb over HTTP: the [`admin`] endpoints of one process, and the [`dashboard`] of a whole cluster.
//!
//! ```no_run
//! # async fn example(server: zklb_server::Server) -> std::io::Result<()> {
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:9090").await?;
//! let metrics = server.monitor();
//! let health = server.monitor();
//! tokio::spawn(zklb_web::admin(listener, move || metrics.metrics(), move || health.ready()));
//! # Ok(()) }
//! ```

mod admin;
mod dashboard;
mod http;
mod survey;

pub use admin::admin;
pub use dashboard::dashboard;
pub use survey::{ListenerStatus, ServerStatus, ServiceStatus, Survey, SurveyError};
pub use zklb_registry::{Config, ParseError, Protocol, Service, State};
