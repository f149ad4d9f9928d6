//! The names of `certificates.rs` in a build without TLS, where no `Config` has any.

use zklb_net::tls::ClientTls;
use zookeeper_client::{Client, Connector, Error};

use zklb_net::Address;

pub(crate) struct Certificates;

impl Certificates {
    pub(crate) fn new(_: ClientTls) -> Self {
        Self
    }

    pub(crate) async fn connect(&self, _: Connector, _: &Address) -> Result<Client, Error> {
        Err(Error::BadArguments(&"zklb-zk was built without its feature \"tls\""))
    }

    pub(crate) async fn renew(&mut self) {}
}
