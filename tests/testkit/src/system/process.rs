//! A child process whose output is collected, and which cannot outlive its test.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, LazyLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::wait::eventually;

/// This variable tells a test that the binaries are already built, by `scripts/test` or by the test that has started
/// it.
pub(crate) const BUILT: &str = "TESTKIT_BINARIES_BUILT";

/// Cargo builds no other package's binaries for a test, so they are built here, in its profile.
/// `--examples` turns on the features that the tests add, so that no library is compiled again.
static BINARIES: LazyLock<PathBuf> = LazyLock::new(|| {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let mut build = Command::new(env!("CARGO"));
    build.args(["build", "--quiet", "--workspace"]);
    // The benchmarks need only the three commands and the module for Python, and each binary takes long to optimise.
    let optimised =
        ["--release", "--lib", "--bin=zklb", "--bin=work-server", "--bin=client-runner"];
    build.args(if cfg!(debug_assertions) {
        &["--lib", "--bins", "--examples"][..]
    } else {
        &optimised
    });
    if std::env::var_os(BUILT).is_none() {
        assert!(build.current_dir(env!("CARGO_MANIFEST_DIR")).status().unwrap().success());
    }
    std::env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned()
});

/// Builds the binaries if that has not been done. It blocks, so call it before a test's own servers have sessions to
/// lose.
pub(crate) fn build_binaries() {
    LazyLock::force(&BINARIES);
}

/// Where the workspace's binaries are.
pub(crate) fn binary_folder() -> &'static Path {
    &BINARIES
}

/// A command for one of the workspace's binaries, free of the caller's `ZKLB_*` settings.
pub fn binary(name: &str) -> Command {
    without_settings(Command::new(binary_folder().join(name)))
}

/// Keeps the caller's `ZKLB_*` variables from `command`.
pub fn without_settings(mut command: Command) -> Command {
    for (key, _) in
        std::env::vars_os().filter(|(key, _)| key.to_string_lossy().starts_with("ZKLB_"))
    {
        command.env_remove(key);
    }
    command
}

struct Output {
    text: Arc<Mutex<String>>,
    reader: JoinHandle<()>,
}

impl Output {
    fn collect(pipe: impl Read + Send + 'static) -> Self {
        let text = Arc::<Mutex<String>>::default();
        let sink = text.clone();
        let reader = thread::spawn(move || {
            for line in BufReader::new(pipe).split(b'\n').map_while(Result::ok) {
                sink.lock().extend([&String::from_utf8_lossy(&line), "\n"]);
            }
        });
        Self { text, reader }
    }
}

/// A child process, which is killed when this is dropped. If its test is failing, the end of its output is printed.
pub struct Process {
    command: String,
    child: Child,
    stdout: Output,
    stderr: Output,
}

impl Process {
    /// Starts `command` with all three standard streams piped.
    pub fn spawn(command: &mut Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap_or_else(|e| panic!("cannot run {command:?}: {e}"));
        let stdout = Output::collect(child.stdout.take().unwrap());
        let stderr = Output::collect(child.stderr.take().unwrap());
        Self { command: format!("{command:?}"), child, stdout, stderr }
    }

    /// Runs `command`, split at its spaces, which must succeed. Returns what it printed.
    pub async fn run(command: &str) -> String {
        let words = Vec::from_iter(command.split_whitespace());
        let mut process = Self::spawn(Command::new(words[0]).args(&words[1..]));
        assert!(process.exit().await.success());
        process.stdout()
    }

    /// Its process id.
    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    /// Sends it `signal` if it runs, and blocks for a few seconds at most until it has exited. This is for a `drop`.
    pub(crate) fn stop_within_seconds(&mut self, signal: Signal) {
        let deadline = Instant::now() + Duration::from_secs(10);
        if self.is_running() {
            self.signal(signal);
        }
        while self.is_running() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(10));
        }
    }

    /// Writes to its stdin.
    pub fn write(&mut self, input: &str) {
        self.child.stdin.as_mut().unwrap().write_all(input.as_bytes()).unwrap();
    }

    /// The whole lines that it has printed so far.
    pub fn stdout(&self) -> String {
        self.stdout.text.lock().clone()
    }

    /// The whole lines that it has logged so far.
    pub fn stderr(&self) -> String {
        self.stderr.text.lock().clone()
    }

    /// Under `--access-log -`, waits for the line about `client`, which must be the only one.
    pub async fn access_line(&self, client: SocketAddr) -> Value {
        let key = format!(r#""client":"{client}""#);
        self.prints(&key).await;
        let log = self.stdout();
        let lines = Vec::from_iter(log.lines().filter(|line| line.contains(&key)));
        assert_eq!(lines.len(), 1, "{log}");
        lines[0].parse().unwrap()
    }

    /// The `end`, `bytes_in` and `bytes_out` of the access log's line about `client`, separated by spaces.
    pub async fn ending(&self, client: SocketAddr) -> String {
        let line = self.access_line(client).await;
        format!("{} {} {}", line["end"].as_str().unwrap(), line["bytes_in"], line["bytes_out"])
    }

    /// Waits until it has printed `text`.
    pub async fn prints(&self, text: &str) {
        eventually(&format!("{text:?} on stdout"), async || self.stdout().contains(text)).await;
    }

    /// Waits until it has logged `text`.
    pub async fn logs(&self, text: &str) {
        eventually(&format!("{text:?} on stderr"), async || self.stderr().contains(text)).await;
    }

    /// Whether it has not exited.
    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Closes its stdin, and waits for its exit and the end of its output.
    pub async fn exit(&mut self) -> ExitStatus {
        drop(self.child.stdin.take());
        eventually("a process to exit", async || {
            !self.is_running()
                && self.stdout.reader.is_finished()
                && self.stderr.reader.is_finished()
        })
        .await;
        self.child.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            eprintln!("--- {}", self.command);
            for text in [self.stdout(), self.stderr()] {
                let lines: Vec<_> = text.lines().collect();
                lines[lines.len().saturating_sub(12)..].iter().for_each(|line| eprintln!("{line}"));
            }
        }
    }
}
