//! Checking that a server's settings fit together. A setting that would have no effect is an error.

use zklb_protocols::is_database;
use zklb_registry::Protocol;

use super::{Builder, Shedding};
use crate::error::BindError;

/// Settings that apply only to some kinds of server.
#[derive(Clone, Copy)]
pub(crate) enum SettingGroup {
    /// The settings for framed sessions.
    Sessions,
    /// The settings for clients that send a hello.
    Hellos,
    /// The settings for clients that send none.
    NoHellos,
    /// The settings for moving streams.
    Streams,
    /// The consent to moves that can lose something.
    LossyMoves,
    /// The settings for a server that listens on a port of its own.
    Port,
}

impl Builder {
    /// Applies the rules that hold for every kind of server. `protocol` must have its final value.
    pub(crate) fn validate(&self) -> Result<(), BindError> {
        if let Some((host, _)) = self.advertise.as_ref().filter(|(host, _)| host.is_wildcard()) {
            return Err(BindError::Wildcard(host.clone()));
        }
        if self.ha && self.service.is_none() {
            return Err(BindError::StandbyWithoutService);
        }
        if self.protocol == Protocol::Framed {
            let reason = "it is for an Acceptor or a forwarder, not framed sessions";
            self.reject(SettingGroup::Streams, reason)?;
        } else {
            self.reject(SettingGroup::Sessions, "it is for framed sessions, not streams")?;
        }
        if self.protocol == Protocol::Tcp {
            self.reject(SettingGroup::Hellos, "these clients say no hello")?;
        } else {
            self.reject(SettingGroup::NoHellos, "these clients learn of a drain in their hello")?;
        }
        if self.stream_protocol.is_some_and(is_database) {
            if self.shedding != Shedding::ThroughListeners {
                let reason =
                    "only listeners move a database's sessions; observe it, or give no protocol";
                return Err(BindError::Unused { setting: "stream_protocol", reason });
            }
            self.reject(
                SettingGroup::LossyMoves,
                "a database's sessions move whole or not at all",
            )?;
        }
        if self.ha {
            let reason = "an active/standby server has no peer to move streams to";
            self.reject(SettingGroup::LossyMoves, reason)?;
        }
        Ok(())
    }

    /// Fails with `reason` if any setting of `group` differs from its default.
    pub(crate) fn reject(
        &self,
        group: SettingGroup,
        reason: &'static str,
    ) -> Result<(), BindError> {
        let default = Self::new();
        let lossy_moves = ("rebalance_streams", self.rebalances_streams);
        let settings: &[(&str, bool)] = match group {
            SettingGroup::Sessions => &[
                ("max_frame", self.max_frame != default.max_frame),
                ("max_buffered", self.max_buffered != default.max_buffered),
                ("max_requests", self.settings.max_requests.is_some()),
                ("stateless", self.is_stateless),
                ("peer_tls", self.peer_tls.is_some()),
                ("key_idle_timeout", self.key_idle_timeout != default.key_idle_timeout),
            ],
            SettingGroup::Hellos => &[("max_hello", self.max_hello != default.max_hello)],
            SettingGroup::NoHellos => &[("drain_delay", self.drain_delay.is_some())],
            SettingGroup::Streams => {
                &[("stream_protocol", self.stream_protocol.is_some()), lossy_moves]
            }
            SettingGroup::LossyMoves => &[lossy_moves],
            SettingGroup::Port => &[
                ("ip", self.ip.is_some()),
                ("allow", self.allowed.is_some()),
                ("hello_timeout", self.settings.hello_timeout != default.settings.hello_timeout),
                ("max_handshakes", self.max_handshakes != default.max_handshakes),
            ],
        };
        match settings.iter().find(|(_, is_set)| *is_set) {
            Some(&(setting, _)) => Err(BindError::Unused { setting, reason }),
            None => Ok(()),
        }
    }
}
