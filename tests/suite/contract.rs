//! Real ZooKeeper keeps the rules that the simulation's model keeps.

mod rules;

use zklb_localzk::Ensemble;
use zklb_testkit::{Fault, Proxy, in_time};

struct Real {
    ensemble: Ensemble,
    proxy: Proxy,
}

impl rules::Subject for Real {
    fn address(&self) -> String {
        self.ensemble.connect_string()
    }

    fn proxy_address(&self) -> String {
        self.proxy.address()
    }

    async fn silence_proxy(&mut self, silent: bool) {
        self.proxy.set(if silent { Fault::BlackHole } else { Fault::None });
    }

    async fn restart(&mut self, outage: impl Future<Output = ()>) {
        self.ensemble.nodes_mut()[0].kill();
        outage.await;
        self.ensemble.revive().await.unwrap();
    }
}

#[tokio::test]
async fn zookeeper_keeps_the_contract() {
    let ensemble = Ensemble::start(1).await.unwrap();
    let proxy = Proxy::start(ensemble.nodes()[0].port());
    in_time("the contract", rules::check(Real { ensemble, proxy })).await;
}
