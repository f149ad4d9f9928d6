//! The names of `certificates.rs` in a build without TLS, where no `Config` has any.

use zklb_tls::ClientTls;
use zookeeper_client::{Client, Connector, Error};

use crate::config::connect_string::ConnectString;

pub(crate) struct Certificates;

impl Certificates {
    pub(crate) fn new(_: ClientTls) -> Self {
        Self
    }

    pub(crate) async fn connect(
        &mut self,
        _: Connector,
        _: &ConnectString,
    ) -> Result<Client, Error> {
        Err(Error::BadArguments(&"zklb-zk was built without its feature \"tls\""))
    }

    pub(crate) async fn renew(&mut self) {}
}
