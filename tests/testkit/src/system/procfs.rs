//! What the kernel says of a process, as opposed to what the process says of itself.

use std::fs;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, prlimit};

use crate::system::process::Process;

fn read(process: &Process, file: &str) -> String {
    fs::read_to_string(format!("/proc/{}/{file}", process.pid())).unwrap()
}

/// Its resident memory, in bytes.
pub fn resident(process: &Process) -> usize {
    let pages: usize = read(process, "statm").split(' ').nth(1).unwrap().parse().unwrap();
    pages * rustix::param::page_size()
}

/// How many files and sockets it has open.
pub fn descriptors(process: &Process) -> usize {
    fs::read_dir(format!("/proc/{}/fd", process.pid())).unwrap().count()
}

/// How many of the process's descriptors are ends of pipes, and how many are not.
pub fn pipes_and_others(process: &Process) -> (usize, usize) {
    let entries = fs::read_dir(format!("/proc/{}/fd", process.pid())).unwrap();
    let targets = Vec::from_iter(entries.filter_map(|it| fs::read_link(it.ok()?.path()).ok()));
    let pipes = targets.iter().filter(|it| it.to_string_lossy().starts_with("pipe:")).count();
    (pipes, targets.len() - pipes)
}

/// Its process id, and those of its living children.
pub fn with_children(process: &Process) -> Vec<u32> {
    let own = process.pid().as_raw_pid().cast_unsigned();
    let parent = process.pid().to_string();
    let is_child = |pid: &u32| {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
        let mut fields = stat.rsplit(") ").next().unwrap().split(' ');
        fields.next() != Some("Z") && fields.next() == Some(&parent)
    };
    let entries = fs::read_dir("/proc").unwrap();
    let pids = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    [own].into_iter().chain(pids.filter(is_child)).collect()
}

/// A process's resident memory in bytes, with each page divided among those that share it.
pub fn proportional_memory_of(pid: u32) -> usize {
    let totals = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
    let kibibytes = totals.split_whitespace().skip_while(|word| *word != "Pss:").nth(1);
    kibibytes.unwrap().parse::<usize>().unwrap() * 1024
}

/// The processor time that it has used.
pub fn cpu_time(process: &Process) -> Duration {
    cpu_time_of(process.pid().as_raw_pid().cast_unsigned())
}

/// The processor time that the process with the id `pid` has used.
pub fn cpu_time_of(pid: u32) -> Duration {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let user_and_system = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
    let ticks: u32 = user_and_system.map(|field| field.parse::<u32>().unwrap()).sum();
    Duration::from_secs(1) * ticks / rustix::param::clock_ticks_per_second() as u32
}

/// The processor time of the process's living threads, to the nanosecond.
pub fn thread_time(process: &Process) -> Duration {
    let threads = fs::read_dir(format!("/proc/{}/task", process.pid())).unwrap();
    let stats =
        threads.filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("schedstat")).ok());
    stats.map(|stat| Duration::from_nanos(stat.split(' ').next().unwrap().parse().unwrap())).sum()
}

/// Sets its soft limit on open files, or with `None` puts it back.
pub fn limit_descriptors(process: &Process, limit: Option<u64>) {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let limit = Rlimit { current: limit.or(maximum), maximum };
    prlimit(Some(process.pid()), Resource::Nofile, limit).unwrap();
}

/// The established IPv4 connections whose local port is `port`.
pub fn established(port: u16) -> u32 {
    established_ports().into_iter().filter(|local| *local == port).count() as u32
}

/// The local port of each established IPv4 connection.
pub fn established_ports() -> Vec<u16> {
    let port_if_established = |row: &str| {
        let mut fields = row.split_whitespace();
        let (_, port) = fields.nth(1)?.split_once(':')?;
        u16::from_str_radix(port, 16).ok().filter(|_| fields.nth(1) == Some("01"))
    };
    fs::read_to_string("/proc/net/tcp").unwrap().lines().filter_map(port_if_established).collect()
}
