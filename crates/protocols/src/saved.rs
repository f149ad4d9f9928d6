//! A follower in the hand-over format, for another process to go on with. A key may be added with a default, and none
//! may be renamed. The format has no times, so every wait begins anew.

use std::collections::BTreeSet;
use std::ops::Not;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::cursor::{Cursor, Header};
use crate::dialect::Phase;
use crate::follower::{Follower, Protocol};
use crate::http2::Http2;
use crate::http2::calls::{Call, Calls};
use crate::http2::user_agent::{Tolerance, UserAgent};
use crate::mqtt::Mqtt;
use crate::mqtt::packets::{Body, Packets};
use crate::timing::Timing;
use crate::websocket::WebSocket;
use crate::websocket::frames::{Frames, Payload};
use crate::websocket::handshake::{Handshake, Headers};
use crate::websocket::plain_http::PlainHttp;
use crate::websocket::replies::Replies;

/// What [`Follower::save`] gives, and [`Follower::restore`] takes.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct SavedFollower {
    dialect: SavedDialect,
    phase: Phase,
    /// The bytes that are left of the payload of the server's frame.
    skip: u64,
    /// Set if neither peer has sent a byte.
    #[serde(default, skip_serializing_if = "Not::not")]
    unused: bool,
    /// Set while plain HTTP may yet become a WebSocket. `phase` is then `passing`, which is safe for any reader.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    plain_http: Option<PlainHttp>,
}

/// Each `header` is the part of a frame's header that the server has sent.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum SavedDialect {
    Http2 {
        header: Header,
        has_settings: bool,
        in_header_block: bool,
        is_going_away: bool,
        calls: SavedCalls,
        #[serde(default)]
        tolerance: Tolerance,
    },
    WebSocket(SavedWebSocket),
    Mqtt {
        header: Header,
        is_version_5: Option<bool>,
        #[serde(default)]
        unacknowledged: BTreeSet<u16>,
        #[serde(default)]
        body: Body,
        client: Option<Packets>,
    },
}

/// The client's side of HTTP/2.
#[derive(Clone, Debug, Deserialize, Serialize)]
struct SavedCalls {
    prefaced: usize,
    header: Header,
    skip: u64,
    open: Vec<u32>,
    #[serde(default)]
    uploading: Vec<u32>,
    latest: u32,
    has_lost_track: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum SavedWebSocket {
    Status(usize),
    Headers(Headers),
    Frames {
        header: Header,
        in_message: bool,
        client: Option<Frames>,
        #[serde(default)]
        unanswered: u32,
        #[serde(default)]
        payload: Payload,
        mqtt: Option<Box<SavedFollower>>,
    },
}

impl Follower {
    /// Whether another process could go on from here. It could not in the last steps of an MQTT move, which end the
    /// connection within seconds.
    pub fn can_be_saved(&self) -> bool {
        match &self.protocol {
            Protocol::Http2(_) => true,
            Protocol::WebSocket(websocket) => !websocket.has_told_broker,
            Protocol::Mqtt(mqtt) => mqtt.dropping_since.is_none() && !mqtt.has_told_broker,
        }
    }

    /// The follower's state for another process, if it [can be saved](Self::can_be_saved).
    pub fn save(&self) -> Option<SavedFollower> {
        if !self.can_be_saved() {
            return None;
        }
        let (dialect, skip) = match self.protocol.clone() {
            Protocol::Http2(it) => save_http2(it),
            Protocol::WebSocket(it) => save_websocket(it),
            Protocol::Mqtt(it) => save_mqtt(it),
        };
        let plain_http = match &self.protocol {
            Protocol::WebSocket(it) => it.plain_http,
            _ => None,
        };
        let phase = if plain_http.is_some() { Phase::Passing } else { self.phase() };
        Some(SavedFollower { dialect, phase, skip, unused: self.is_unused, plain_http })
    }

    /// Goes on where the saved follower was. Any request to leave must be [made](Self::set_request) again.
    pub fn restore(saved: SavedFollower, now: Instant) -> Self {
        let SavedFollower { dialect, phase, skip, unused, plain_http } = saved;
        let cursor = |header| Cursor { header, payload_left: skip };
        let protocol = match dialect {
            SavedDialect::Http2 { header, in_header_block, calls, tolerance, .. } => {
                Protocol::Http2(Http2 {
                    phase,
                    from_server: cursor(header),
                    in_header_block,
                    from_client: Cursor { header: calls.header, payload_left: calls.skip },
                    preface_read: calls.prefaced,
                    user_agent: match calls.latest {
                        0 => UserAgent::Awaited,
                        _ => UserAgent::Known(tolerance),
                    },
                    calls: Calls {
                        unanswered: calls
                            .open
                            .into_iter()
                            .map(|it| Call::resume(it, now))
                            .collect(),
                        uploading: calls.uploading,
                        latest: calls.latest,
                        has_lost_track: calls.has_lost_track,
                        ..Calls::default()
                    },
                })
            }
            SavedDialect::WebSocket(saved) => {
                let phase = if plain_http.is_some() { Phase::Opening } else { phase };
                let mut websocket = WebSocket { phase, plain_http, ..WebSocket::default() };
                match saved {
                    SavedWebSocket::Status(at) => websocket.handshake = Handshake::Status(at),
                    SavedWebSocket::Headers(it) => websocket.handshake = Handshake::Headers(it),
                    SavedWebSocket::Frames {
                        header,
                        in_message,
                        client,
                        unanswered,
                        payload,
                        mqtt,
                    } => {
                        websocket.from_server =
                            Frames { cursor: cursor(header), in_message, payload };
                        websocket.from_client = client;
                        websocket.mqtt = match mqtt.map(|it| Self::restore(*it, now).protocol) {
                            Some(Protocol::Mqtt(mqtt)) => Some(mqtt.into()),
                            _ => None,
                        };
                        websocket.replies = Replies::restore(unanswered, now);
                    }
                }
                Protocol::WebSocket(websocket)
            }
            SavedDialect::Mqtt { header, is_version_5, unacknowledged, body, client } => {
                let cursor = cursor(header);
                let from_server = Packets { cursor, unacknowledged, body, ..Packets::default() };
                let fresh = Mqtt::default();
                Protocol::Mqtt(Mqtt {
                    phase,
                    is_version_5,
                    from_server,
                    from_client: client,
                    ..fresh
                })
            }
        };
        Self { protocol, timing: Timing::new(now), is_unused: unused }
    }
}

fn save_http2(http2: Http2) -> (SavedDialect, u64) {
    let Http2 { phase, from_server, in_header_block, from_client, preface_read, calls, user_agent } =
        http2;
    let dialect = SavedDialect::Http2 {
        header: from_server.header,
        has_settings: phase != Phase::Opening,
        in_header_block,
        is_going_away: matches!(phase, Phase::Finishing | Phase::Closed),
        calls: SavedCalls {
            prefaced: preface_read,
            header: from_client.header,
            skip: from_client.payload_left,
            open: calls.unanswered.iter().map(|call| call.stream).collect(),
            uploading: calls.uploading,
            latest: calls.latest,
            has_lost_track: calls.has_lost_track,
        },
        tolerance: user_agent.tolerance(),
    };
    (dialect, from_server.payload_left)
}

fn save_websocket(websocket: WebSocket) -> (SavedDialect, u64) {
    let WebSocket { phase, handshake, from_server, from_client, replies, mqtt, .. } = websocket;
    let saved = match (phase, handshake) {
        (Phase::Opening, Handshake::Status(at)) => SavedWebSocket::Status(at),
        (Phase::Opening, Handshake::Headers(headers)) => SavedWebSocket::Headers(headers),
        _ => SavedWebSocket::Frames {
            header: from_server.cursor.header,
            in_message: from_server.in_message,
            client: from_client,
            unanswered: replies.unanswered,
            payload: from_server.payload,
            mqtt: mqtt.map(|mqtt| {
                let phase = mqtt.phase;
                let (dialect, skip) = save_mqtt(*mqtt);
                SavedFollower { dialect, phase, skip, unused: false, plain_http: None }.into()
            }),
        },
    };
    (SavedDialect::WebSocket(saved), from_server.cursor.payload_left)
}

fn save_mqtt(mqtt: Mqtt) -> (SavedDialect, u64) {
    let Packets { cursor, unacknowledged, body, .. } = mqtt.from_server;
    let dialect = SavedDialect::Mqtt {
        header: cursor.header,
        is_version_5: mqtt.is_version_5,
        unacknowledged,
        body,
        client: mqtt.from_client,
    };
    (dialect, cursor.payload_left)
}
