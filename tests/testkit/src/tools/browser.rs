//! Headless Chromium, driven over WebDriver.

use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Signal, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;
use zklb_localzk::free_port;

use crate::http::request;
use crate::system::process::Process;
use crate::wait::eventually;

/// One tab. The browser is killed when this is dropped.
pub struct Browser {
    driver: Process,
    port: u16,
    session: String,
    _profile: TempDir,
}

impl Browser {
    /// Opens the page on `port` of loopback.
    pub async fn open(page: u16) -> Self {
        let port = free_port().unwrap();
        let profile = TempDir::new().unwrap();
        let mut driver = Command::new("chromedriver");
        driver.arg(format!("--port={port}")).env("TMPDIR", profile.path()).process_group(0);
        let driver = Process::spawn(&mut driver);
        let mut browser = Self { driver, port, session: "/session".into(), _profile: profile };
        browser.driver.prints("started successfully").await;

        // The sandbox cannot run as root, and no name is looked up, so that nothing leaves loopback.
        let args = [
            "--headless",
            "--no-sandbox",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        let wanted = json!({
            "goog:chromeOptions": { "args": args },
            "goog:loggingPrefs": { "browser": "SEVERE" },
        });
        let session = browser.post("", json!({ "capabilities": { "alwaysMatch": wanted } })).await;
        browser.session = format!("/session/{}", session["sessionId"].as_str().unwrap());
        browser.post("/url", json!({ "url": format!("http://127.0.0.1:{page}/") })).await;
        browser
    }

    async fn post(&self, path: &str, body: Value) -> Value {
        let path = format!("{}{path}", self.session);
        let (status, answer) = request("POST", self.port, &path, body.to_string()).await;
        assert_eq!(status, 200, "{answer}");
        answer.parse::<Value>().unwrap()["value"].take()
    }

    /// The value of a JavaScript expression on the page.
    pub async fn eval(&self, expression: &str) -> Value {
        let script = json!({ "script": format!("return {expression}"), "args": [] });
        self.post("/execute/sync", script).await
    }

    /// The visible text of each element that `selector` matches.
    pub async fn texts(&self, selector: &str) -> Vec<String> {
        let all = format!("[...document.querySelectorAll({})]", Value::from(selector));
        serde_json::from_value(
            self.eval(&format!("{all}.map((e) => e.innerText ?? e.textContent)")).await,
        )
        .unwrap()
    }

    /// Waits until an element that `selector` matches shows `text`.
    pub async fn shows(&self, selector: &str, text: &str) {
        let is_shown = async || self.texts(selector).await.iter().any(|shown| shown.contains(text));
        eventually(&format!("{text:?} in {selector}"), is_shown).await;
    }

    /// Makes the page believe that its reader prefers `light` or `dark`.
    pub async fn prefer(&self, scheme: &str) {
        let features = json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] });
        let command = json!({ "cmd": "Emulation.setEmulatedMedia", "params": features });
        self.post("/goog/cdp/execute", command).await;
    }

    /// The errors on the console since the last call.
    pub async fn errors(&self) -> Value {
        self.post("/se/log", json!({ "type": "browser" })).await
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = kill_process_group(self.driver.pid(), Signal::KILL);
    }
}
