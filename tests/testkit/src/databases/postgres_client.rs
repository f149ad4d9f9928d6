//! A client of PostgreSQL that sends any message, and shows what it is answered.

use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::wait::in_time;

/// A message whose body is all of `parts`.
pub fn message(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    [&[tag][..], &(4 + body.len() as u32).to_be_bytes(), &body].concat()
}

/// One session of a user whom the server trusts.
pub struct PostgresClient {
    socket: BufReader<TcpStream>,
    /// The key with which its queries are cancelled.
    key: Vec<u8>,
    /// Every message that it has had since its login, but for the descriptions of rows, which name tables by number.
    pub transcript: Vec<String>,
}

impl PostgresClient {
    /// Logs in as `postgres`.
    pub async fn connect(port: u16) -> Self {
        Self::connect_with(port, &[]).await.unwrap()
    }

    /// Logs in with more `parameters`. An error has the server's code.
    pub async fn connect_with(port: u16, parameters: &[(&str, &str)]) -> Result<Self, String> {
        let socket = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
        socket.set_nodelay(true).unwrap();
        let mut client =
            Self { socket: BufReader::new(socket), key: Vec::new(), transcript: Vec::new() };
        let pairs = [("user", "postgres")].iter().chain(parameters);
        let pairs = String::from_iter(pairs.flat_map(|(name, value)| [*name, "\0", value, "\0"]));
        client.send(&message(0, &[b"\0\x03\0\0", pairs.as_bytes(), b"\0"])[1..]).await;
        let answer = client.answer().await;
        client.transcript.clear();
        if answer.is_empty() { Ok(client) } else { Err(answer) }
    }

    /// Its own address, as a listener shows it.
    pub fn address(&self) -> String {
        self.socket.get_ref().local_addr().unwrap().to_string()
    }

    /// Sends `bytes`. If the connection has ended, the next answer says so.
    pub async fn send(&mut self, bytes: &[u8]) {
        let _ = self.socket.write_all(bytes).await;
    }

    /// Sends a Query, and does not wait.
    pub async fn begin_query(&mut self, sql: &str) {
        self.send(&message(b'Q', &[sql.as_bytes(), b"\0"])).await;
    }

    /// Runs `sql` by the simple protocol.
    pub async fn query(&mut self, sql: &str) -> String {
        self.begin_query(sql).await;
        self.answer().await
    }

    /// Prepares `sql` under `name`, which is empty for the unnamed statement.
    pub async fn parse(&mut self, name: &str, sql: &str) -> String {
        let parse = message(b'P', &[name.as_bytes(), b"\0", sql.as_bytes(), b"\0\0\0"]);
        self.send(&[parse, message(b'S', &[])].concat()).await;
        self.answer().await
    }

    /// Runs the statement `name` with `values`.
    pub async fn execute(&mut self, name: &str, values: &[&str]) -> String {
        let mut bound = Vec::from((values.len() as u16).to_be_bytes());
        for value in values {
            bound.extend((value.len() as u32).to_be_bytes());
            bound.extend(value.as_bytes());
        }
        let bind = message(b'B', &[b"\0", name.as_bytes(), b"\0\0\0", &bound, b"\0\0"]);
        self.send(&[bind, message(b'E', &[&[0; 5]]), message(b'S', &[])].concat()).await;
        self.answer().await
    }

    /// Sends a cancel request, and waits until that has been dealt with.
    pub async fn cancel(&self) {
        let mut socket =
            TcpStream::connect(self.socket.get_ref().peer_addr().unwrap()).await.unwrap();
        socket
            .write_all(&message(0, &[&80_877_102_u32.to_be_bytes(), &self.key])[1..])
            .await
            .unwrap();
        assert_eq!(in_time("the end of a cancel request", socket.read(&mut [0])).await.unwrap(), 0);
    }

    /// The port of the server that has its session.
    pub async fn server(&mut self) -> u16 {
        let port = self.query("select inet_server_port()").await;
        port.parse().unwrap_or_else(|_| panic!("{port}"))
    }

    /// Reads until the server is ready for a query or for the data of a COPY. Each row is a line, with bars between its
    /// values. An error is `ERROR` and its code, and the end of the connection is `CLOSED`.
    pub async fn answer(&mut self) -> String {
        let mut lines = Vec::new();
        loop {
            let Ok((tag, body)) = in_time("an answer from PostgreSQL", self.read()).await else {
                lines.push("CLOSED".into());
                return lines.join("\n");
            };
            let mut text = String::from_utf8_lossy(&body).into_owned();
            match tag {
                b'K' => self.key = body,
                b'D' => lines.push(row(&body)),
                b'E' => {
                    text = format!(
                        "ERROR {}",
                        text.split('\0').find_map(|it| it.strip_prefix('C')).unwrap()
                    );
                    lines.push(text.clone());
                }
                b'A' => text = String::from_utf8_lossy(&body[4..]).into(),
                b'T' => text.clear(),
                _ => {}
            }
            self.transcript.push(format!("{} {text}", tag as char));
            if matches!(tag, b'Z' | b'G') {
                return lines.join("\n");
            }
        }
    }

    async fn read(&mut self) -> std::io::Result<(u8, Vec<u8>)> {
        let tag = self.socket.read_u8().await?;
        let mut body = vec![0; self.socket.read_u32().await? as usize - 4];
        self.socket.read_exact(&mut body).await?;
        Ok((tag, body))
    }
}

fn row(body: &[u8]) -> String {
    let mut rest = &body[2..];
    let mut values = Vec::new();
    while let Some((length, after)) = rest.split_first_chunk() {
        let length = usize::try_from(i32::from_be_bytes(*length)).ok();
        values
            .push(length.map_or("null".into(), |length| String::from_utf8_lossy(&after[..length])));
        rest = &after[length.unwrap_or(0)..];
    }
    values.join("|")
}
