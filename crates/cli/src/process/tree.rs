//! Finding the processes that another has started.

use rustix::process::Pid;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// The descendants of `root`, parents first, without those in `except` and their descendants.
pub(crate) fn descendants(root: Pid, except: &[Pid]) -> Vec<Pid> {
    let mut system = System::new();
    system.refresh_processes_specifics(
        ProcessesToUpdate::All,
        false,
        ProcessRefreshKind::nothing().without_tasks(),
    );
    let pid = |pid: sysinfo::Pid| Pid::from_raw(pid.as_u32() as i32);
    let mut processes = vec![root];
    let mut next = 0;
    while let Some(&parent) = processes.get(next) {
        let children = system
            .processes()
            .values()
            .filter(|process| process.parent().and_then(pid) == Some(parent));
        processes.extend(
            children.filter_map(|child| pid(child.pid())).filter(|child| !except.contains(child)),
        );
        next += 1;
    }
    processes.split_off(1)
}
