//! A check that connects to an MQTT broker, by version 3.1.1. A broker that refuses the login has shown that it runs.

use std::io::ErrorKind;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use zklb_net::sys::unique_id;

use super::error::ProbeError;

/// A CONNECT up to its client id of 23 bytes, with a clean session, no will, and a keep-alive of 10 s.
const CONNECT: &[u8] = b"\x10\x23\0\x04MQTT\x04\x02\0\x0a\0\x17";
const DISCONNECT: &[u8] = b"\xe0\0";
const CONNACK: u8 = 0x20;
const ACCEPTED: u8 = 0;
/// The code for "server unavailable", and those of version 5 for that and for "server busy".
const UNAVAILABLE: [u8; 3] = [3, 0x88, 0x89];

pub(super) async fn check(mut stream: TcpStream) -> Result<(), ProbeError> {
    // Two checks with one id would throw each other out.
    let id = format!("zklbcheck{:.14}", unique_id().simple().to_string());
    stream.write_all(&[CONNECT, id.as_bytes()].concat()).await?;
    let mut answer = [0; 4];
    match stream.read_exact(&mut answer).await {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Err(ProbeError::HungUp),
        read => read?,
    };
    match answer {
        [CONNACK, _, _, ACCEPTED] => Ok(stream.write_all(DISCONNECT).await?),
        [CONNACK, _, _, code] if UNAVAILABLE.contains(&code) => {
            Err(ProbeError::Wrong("the broker says that it is unavailable".into()))
        }
        [CONNACK, ..] => Ok(()),
        _ => Err(ProbeError::Foreign("MQTT")),
    }
}
