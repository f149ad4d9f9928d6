//! The flags that several commands share, and readers for the values of flags.

pub(crate) mod access_log;
pub(crate) mod admin;
pub(crate) mod control;
pub(crate) mod relay;
pub(crate) mod reload;
pub(crate) mod tls;
pub(crate) mod zookeeper;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Context, ensure};
use clap::Arg;
use heck::ToShoutySnakeCase;
use zklb_registry::Host;
use zklb_registry::settings::Setting;
use zklb_registry::settings::value::BadValue;
pub(crate) use zklb_registry::settings::value::{pace, positive, time, time_in};

/// Lets `#[arg(setting = &X, value_parser = parser(&X))]` declare the flag of the setting `X`.
pub(crate) trait SettingFlag {
    /// Takes the flag's name, variable and default from `setting`.
    fn setting<T>(self, setting: &Setting<T>) -> Self;

    /// The same with no default, for a flag whose help describes that in words.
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

/// A value that can be "off". Under its own name, clap would take an `Option` for an optional flag.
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

/// A lone port is on loopback. `:PORT` is on every address, as it is for Go programs.
pub(crate) fn listening_address(text: &str) -> anyhow::Result<SocketAddr> {
    let (ip, port) = match text.trim().rsplit_once(':') {
        None => (Some(Ipv4Addr::LOCALHOST.into()), text.trim()),
        Some(("", port)) => (Some(zklb_net::every_address()), port),
        Some((host, port)) => (ip(host).ok(), port),
    };
    (ip.zip(port.parse().ok()).map(SocketAddr::from))
        .context("write a port, or an IP address and a port such as 0.0.0.0:9090")
}
