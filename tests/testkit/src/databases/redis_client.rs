//! A client of Redis that pipelines any commands, and shows what it is answered.

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::wait::in_time;

/// One connection.
pub struct RedisClient(BufReader<TcpStream>);

impl RedisClient {
    /// Connects to `port` of loopback.
    pub async fn connect(port: u16) -> Self {
        let socket = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
        socket.set_nodelay(true).unwrap();
        Self(BufReader::new(socket))
    }

    /// Its own address, as a listener shows it.
    pub fn address(&self) -> String {
        self.0.get_ref().local_addr().unwrap().to_string()
    }

    /// Sends `commands` in one write, and does not wait. Semicolons separate them and spaces their arguments, in which
    /// a tilde stands for a space.
    pub async fn send(&mut self, commands: &str) {
        let encode = |command: &str| {
            let words =
                Vec::from_iter(command.split_whitespace().map(|word| word.replace('~', " ")));
            let strings = words.iter().map(|word| format!("${}\r\n{word}\r\n", word.len()));
            format!("*{}\r\n{}", words.len(), String::from_iter(strings))
        };
        let _ =
            self.0.write_all(String::from_iter(commands.split(';').map(encode)).as_bytes()).await;
    }

    /// Sends `commands`, and returns their replies with semicolons between them.
    pub async fn call(&mut self, commands: &str) -> String {
        self.send(commands).await;
        self.replies(commands.split(';').count()).await
    }

    /// Reads `count` replies. The elements of each have spaces between them, and the end of the connection is `CLOSED`.
    pub async fn replies(&mut self, count: usize) -> String {
        let mut replies = Vec::new();
        for _ in 0..count {
            replies
                .push(in_time("a reply from Redis", self.read()).await.unwrap_or("CLOSED".into()));
        }
        replies.join("; ")
    }

    /// The port of the server that has the connection.
    pub async fn server(&mut self) -> u16 {
        let reply = self.call("CONFIG GET port").await;
        reply.split(' ').find_map(|word| word.parse().ok()).unwrap_or_else(|| panic!("{reply}"))
    }

    async fn read(&mut self) -> Option<String> {
        let mut words = Vec::new();
        let mut open = 1;
        while open > 0 {
            let mut line = String::new();
            self.0.read_line(&mut line).await.ok()?;
            let (kind, rest) = line.trim_end().split_at_checked(1)?;
            open -= 1;
            match (kind, rest.parse::<usize>()) {
                ("$" | "=", Ok(length)) => {
                    let mut string = vec![0; length + 2];
                    self.0.read_exact(&mut string).await.ok()?;
                    words.push(String::from_utf8_lossy(&string[..length]).into());
                }
                ("*" | "~" | ">", Ok(count)) => open += count,
                ("%", Ok(count)) => open += 2 * count,
                ("+" | ":", _) => words.push(rest.into()),
                _ => words.push(line.trim_end().to_owned()),
            }
        }
        Some(words.join(" "))
    }
}
