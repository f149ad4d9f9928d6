//! Parsers for the values of settings. Each error says what to write instead.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::num::NonZeroUsize;

use anyhow::{Context, ensure};
use clap::Arg;
use heck::ToShoutySnakeCase;
use zklb_registry::settings::Setting;
use zklb_registry::settings::value::BadValue;
pub(crate) use zklb_registry::settings::value::{pace, positive, time, time_in};
use zklb_registry::{Address, Host, ParseError};
use zklb_server::StreamProtocol;

/// Lets `#[arg(setting = &X, value_parser = parser(&X))]` declare the flag of the setting `X`.
pub(crate) trait SettingFlag {
    /// Takes the flag's name, variable and default from `setting`.
    fn setting<T>(self, setting: &Setting<T>) -> Self;

    /// Takes only the name and the variable, for a flag whose help describes its default in words.
    fn optional_setting<T>(self, setting: &Setting<T>) -> Self;
}

impl SettingFlag for Arg {
    fn setting<T>(self, setting: &Setting<T>) -> Self {
        self.optional_setting(setting).required(false).default_value(setting.default_text())
    }

    fn optional_setting<T>(self, setting: &Setting<T>) -> Self {
        let variable = format!("ZKLB_{}", setting.name.to_shouty_snake_case());
        self.long(setting.name).env(variable).value_name(setting.placeholder())
    }
}

pub(crate) fn parser<T>(
    setting: &'static Setting<T>,
) -> impl Fn(&str) -> Result<T, BadValue> + Clone {
    |text| setting.parse(text)
}

/// A value that can be "off". The alias hides the `Option` from clap, which would take it for an optional flag.
pub(crate) type OrOff<T> = Option<T>;

pub(crate) fn zone(text: &str) -> anyhow::Result<String> {
    ensure!(text.len() <= 255, "it must be at most 255 bytes");
    Ok(text.trim().into())
}

pub(crate) fn ip(text: &str) -> anyhow::Result<IpAddr> {
    let host = text.parse::<Host>().ok();
    let localhost = host.as_ref().filter(|host| host.is_loopback()).map(|_| [127, 0, 0, 1].into());
    (host.and_then(|host| host.ip()).or(localhost))
        .context("write an IP address with no port, such as 0.0.0.0")
}

/// An address to listen on. A lone port is on loopback, and `:PORT` is on every address, as in Go.
pub(crate) fn listening_address(text: &str) -> anyhow::Result<SocketAddr> {
    let (ip, port) = match text.trim().rsplit_once(':') {
        None => (Some(Ipv4Addr::LOCALHOST.into()), text.trim()),
        Some(("", port)) => (Some(zklb_net::every_address()), port),
        Some((host, port)) => (ip(host).ok(), port),
    };
    (ip.zip(port.parse().ok()).map(SocketAddr::from))
        .context("write a port, or an IP address and a port such as 0.0.0.0:9090")
}

/// The address of a program. A lone port is on loopback.
pub(super) fn program_address(text: &str) -> Result<Address, ParseError> {
    let port = text.trim().trim_start_matches(':');
    let is_lone_port =
        !port.is_empty() && port.bytes().all(|byte| byte.is_ascii_digit()) && !text.contains("::");
    if is_lone_port { format!("127.0.0.1:{port}").parse() } else { text.parse() }
}

pub(super) fn advertised_address(text: &str) -> anyhow::Result<(Host, Option<u16>)> {
    let (host, port) = zklb_net::host_and_port(text)?;
    ensure!(!host.is_wildcard(), "clients cannot dial a wildcard; name a real address");
    Ok((host, port))
}

pub(super) fn threads(text: &str) -> anyhow::Result<NonZeroUsize> {
    let threads = text.trim().parse().ok().filter(|threads: &NonZeroUsize| threads.get() <= 1024);
    threads.context("write a whole number from 1 to 1024")
}

/// The values of `--protocol`.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(super) enum ProtocolName {
    Grpc,
    #[value(alias = "h2", alias = "h2c", alias = "http/2")]
    Http2,
    #[value(alias = "ws", alias = "websockets")]
    Websocket,
    Mqtt,
    #[value(alias = "postgresql", alias = "pg")]
    Postgres,
    #[value(alias = "valkey")]
    Redis,
}

impl From<ProtocolName> for StreamProtocol {
    fn from(name: ProtocolName) -> Self {
        match name {
            ProtocolName::Grpc => Self::Grpc,
            ProtocolName::Http2 => Self::Http2,
            ProtocolName::Websocket => Self::WebSocket,
            ProtocolName::Mqtt => Self::Mqtt,
            ProtocolName::Postgres => Self::Postgres,
            ProtocolName::Redis => Self::Redis,
        }
    }
}
