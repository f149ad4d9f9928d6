//! Mutual TLS in the server, beside HAProxy ending it in front of a plain one.

use zklb_client::Client;
use zklb_testkit::procfs::resident;
use zklb_testkit::{Pki, Process, WorkServer};

use crate::effort::rounds;
use crate::fleet::open;
use crate::table::Table;
use crate::{haproxy, requests, sessions};

const IDLE_SESSIONS: usize = 2000;

pub async fn run() -> Table {
    let mut table = Table::new("mutual TLS 1.3 with P-256 certificates, and no resumption");
    sessions::free_ports_at_once();
    let pki = Pki::default();
    let bind = haproxy::tls_options(&pki, "server") + " no-tls-tickets";
    let client = |port: u16, tls| {
        Client::builder(vec![format!("127.0.0.1:{port}").parse().unwrap()]).tls(tls).build()
    };
    for _ in rounds(5) {
        let ours = WorkServer::unregistered(&pki.mutual("server")).await;
        measure(&mut table, "zklb", &client(ours.port, Some(pki.sides().0)), &[&ours]).await;

        let behind = WorkServer::unregistered("").await;
        let proxy = haproxy::run_bound([behind.port], "maxconn 4000", &bind, "").await;
        let through = client(proxy.port, Some(pki.sides().0));
        measure(&mut table, "HAProxy in front", &through, &[&proxy, &behind]).await;

        let plain = WorkServer::unregistered("").await;
        measure(&mut table, "zklb without TLS", &client(plain.port, None), &[&plain]).await;
    }
    table
}

async fn measure(table: &mut Table, who: &str, client: &Client, processes: &[&Process]) {
    let memory =
        || processes.iter().map(|process| resident(process)).sum::<usize>() as f64 / 1024.0;
    // The first sessions page the code in.
    let _first = open(client, 10).await;
    let before = memory();
    let idle = open(client, IDLE_SESSIONS).await;
    table.add("KiB of growth per idle session", who, (memory() - before) / IDLE_SESSIONS as f64);
    drop(idle);
    table.add("requests a second", who, requests::framed(client, 1).await);
    table.add("new sessions a second", who, sessions::churn(client).await);
}
