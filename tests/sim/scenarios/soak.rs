//! The soak's faults and checks, on the seeds that every change must pass.

use std::process::Command;

use zklb_soak::check::check_sessions;

#[test]
fn no_promise_is_broken_under_faults() {
    for seed in 0..8 {
        let violations = check_sessions(&zklb_sim::soak::run(seed));
        assert!(violations.is_empty(), "seed {seed}: {}", violations[0]);
    }
}

#[test]
fn a_seed_repeats_its_history_and_its_log_exactly_in_another_process() {
    let run = |seed| {
        let flags = ["--seed", seed, "--history", "--log", "debug"];
        let output = Command::new(env!("CARGO_BIN_EXE_simulate")).args(flags).output().unwrap();
        assert!(output.status.success() && output.stdout.len() > 1 << 20);
        // The cache files are real, and in a new folder each time.
        let log = String::from_utf8(output.stderr).unwrap();
        (output.stdout, String::from_iter(log.lines().filter(|line| !line.contains("zklb-sim-"))))
    };
    let first = run("22");
    assert!(first == run("22"));
    assert!(first.0 != run("23").0);
}

#[test]
fn a_run_does_not_depend_on_those_before_it() {
    let history = |seed| serde_json::to_string(&zklb_sim::soak::run(seed)).unwrap();
    assert!(history(9) == history(9));
}
