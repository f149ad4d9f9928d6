//! A round trip of any length, for real packets in the benchmark's own namespace.
//!
//! Whatever listens on 127.0.0.1 can also be dialled at [`FAR`]. That leads through a TUN device, where a thread
//! holds each packet for half the round trip. Unlike a delaying proxy, it makes connecting cost what it should.

use std::net::Ipv4Addr;
use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};
use std::{fs, thread};

use zklb_client::Service;
use zklb_testkit::{Cluster, Process, WorkServer};

const DEVICE: &str = "wan";
const FAR: Ipv4Addr = Ipv4Addr::new(10, 9, 116, 248);
const NEAR: Ipv4Addr = Ipv4Addr::new(10, 9, 0, 1);
/// The pairs of addresses that are swapped in each packet as it comes back. The two 16-bit halves of both addresses of
/// a pair have the same sum, so no checksum changes.
const TWINS: [[Ipv4Addr; 2]; 2] = [[FAR, Ipv4Addr::LOCALHOST], [NEAR, Ipv4Addr::new(10, 8, 0, 2)]];
/// The most packets in the kernel's queue, and in ours.
const QUEUE: usize = 30_000;

static ROUND_TRIP: OnceLock<Duration> = OnceLock::new();

pub fn round_trip() -> Duration {
    ROUND_TRIP.get().copied().unwrap_or_default()
}

/// The address of this machine, one round trip away.
pub fn far_host() -> Ipv4Addr {
    if round_trip().is_zero() { Ipv4Addr::LOCALHOST } else { FAR }
}

/// The flags of a server that is one round trip from its clients.
pub fn far_flags() -> String {
    format!("--bind 127.0.0.1 --advertise {}", far_host())
}

pub async fn far_servers(cluster: &Cluster, count: usize, flags: &str) -> Vec<WorkServer> {
    cluster.servers_with(count, &format!("{} {flags}", far_flags())).await
}

/// ZooKeeper is as far from clients as the servers are.
pub fn far_zookeeper(cluster: &Cluster) -> String {
    cluster.zk.replace("127.0.0.1", &far_host().to_string())
}

pub fn far_service(cluster: &Cluster) -> Service {
    Service::new(&far_zookeeper(cluster), &cluster.name).unwrap()
}

/// Sets the round trip for the rest of this process's life.
pub async fn delay(round_trip: Duration) {
    let mut config = tun::Configuration::default();
    config.tun_name(DEVICE).address(NEAR).netmask((255, 254, 0, 0)).up();
    let device = tun::create(&config).expect("--rtt needs /dev/net/tun");
    Process::run(&format!("/sbin/ip link set {DEVICE} txqueuelen {QUEUE}")).await;
    fs::write(format!("/proc/sys/net/ipv4/conf/{DEVICE}/route_localnet"), "1").unwrap();
    thread::spawn(move || reflect(&device, round_trip / 2));
    ROUND_TRIP.set(round_trip).unwrap();
}

fn reflect(device: &tun::Device, delay: Duration) {
    let (held, released) = mpsc::sync_channel::<(Instant, Vec<u8>)>(QUEUE);
    thread::scope(|threads| {
        threads.spawn(|| {
            for (due, packet) in released {
                thread::sleep(due - Instant::now());
                device.send(&packet).unwrap();
            }
        });
        let mut buffer = [0; 2048];
        loop {
            let size = device.recv(&mut buffer).unwrap();
            if swap_addresses(&mut buffer[..size]).is_some() {
                held.send((Instant::now() + delay, buffer[..size].to_vec())).unwrap();
            }
        }
    });
}

/// `None` for a packet that is not IPv4 between two of the twins.
fn swap_addresses(packet: &mut [u8]) -> Option<()> {
    packet.first().filter(|version| *version >> 4 == 4)?;
    for address in packet.get_mut(12..20)?.as_chunks_mut::<4>().0 {
        let [a, b] = TWINS.into_iter().find(|twins| twins.contains(&(*address).into()))?;
        *address = if a.octets() == *address { b } else { a }.octets();
    }
    Some(())
}
