//! The model keeps the rules that real ZooKeeper keeps.

#[path = "../../suite/contract/rules.rs"]
mod rules;

use std::net::Ipv4Addr;

use tokio::io::copy_bidirectional;
use tokio::task::spawn_local;
use turmoil::net::{TcpListener, TcpStream};
use zklb_sim::zookeeper::Server;
use zklb_sim::{Cluster, Partition};

use crate::on_a_lan;

struct Model {
    cluster: Cluster,
    proxy: zklb_sim::Host,
}

impl rules::Subject for Model {
    fn address(&self) -> String {
        self.cluster.connect_string()
    }

    fn proxy_address(&self) -> String {
        format!("{}:{}", self.proxy.ip, Server::PORT)
    }

    async fn silence_proxy(&mut self, silent: bool) {
        let world = &self.cluster.world;
        let proxy = self.proxy.ip;
        if silent {
            world.partition(proxy, world.own_ip, Partition::Both)
        } else {
            world.heal(proxy, world.own_ip)
        }
        tokio::time::sleep(crate::ms(2)).await;
    }

    async fn restart(&mut self, outage: impl Future<Output = ()>) {
        self.cluster.zk.kill();
        outage.await;
        self.cluster.restart_zookeeper();
        tokio::time::sleep(crate::ms(2)).await;
    }
}

#[test]
fn the_model_keeps_the_contract() {
    on_a_lan(async |cluster| {
        let proxy = cluster.host("proxy");
        let zk = cluster.zk.ip;
        proxy.start(async move {
            let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, Server::PORT)).await.unwrap();
            while let Ok((mut near, _)) = listener.accept().await {
                spawn_local(async move {
                    copy_bidirectional(
                        &mut near,
                        &mut TcpStream::connect((zk, Server::PORT)).await?,
                    )
                    .await
                });
            }
        });
        tokio::time::sleep(crate::ms(2)).await;
        rules::check(Model { cluster, proxy }).await;
    });
}
