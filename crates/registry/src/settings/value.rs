//! Values as people type them. A setting and the flag of its name are read by the same function.

use std::num::NonZeroU32;
use std::ops::RangeInclusive;
use std::time::Duration;

use bytesize::ByteSize;
use humantime::format_duration;
use zklb_balance::{BreakerMode, Policy};

use super::live::Balance;

/// The longest time of any setting, so that none overflows a clock.
pub const YEAR: Duration = Duration::from_hours(8766);

/// The largest weight, as in DNS. A record with more is taken for nonsense.
pub const MAX_WEIGHT: NonZeroU32 = NonZeroU32::MIN.saturating_add(65_534);

/// The range of the rate of moves, in sessions a second.
pub const PACES: RangeInclusive<f64> = 0.01..=1e6;

/// The range of the load bound for hashing, in multiples of a fair share.
pub const BOUNDS: RangeInclusive<f64> = 1.0..=100.0;

/// The limits that can be set on a frame or a record, in bytes.
pub const SIZES: RangeInclusive<usize> = 1 << 10..=1 << 30;

/// The lowest limit on a hello, which must have room for a session's state.
pub const MIN_HELLO: usize = 2 * zklb_wire::MAX_STATE;

/// A value that does not parse or is out of range. Its message says what to write instead.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct BadValue(String);

fn or_advise<T>(value: Option<T>, what: &str) -> Result<T, BadValue> {
    value.ok_or_else(|| BadValue(format!("write {what}")))
}

/// Makes a parser of times within `range`.
pub fn time_in(
    range: RangeInclusive<Duration>,
) -> impl Fn(&str) -> Result<Duration, BadValue> + Clone {
    move |text| {
        let time = humantime::parse_duration(text.trim()).ok();
        let time = or_advise(time, "a time with its unit, such as 100ms, 2s or 5m")?;
        let least = format_duration(*range.start());
        let most = format_duration(*range.end());
        let out_of_range = || BadValue(format!("it must be from {least} to {most}"));
        range.contains(&time).then_some(time).ok_or_else(out_of_range)
    }
}

/// Parses a time from a millisecond to a year.
pub fn time(text: &str) -> Result<Duration, BadValue> {
    time_in(Duration::from_millis(1)..=YEAR)(text)
}

/// Parses a whole number above 0.
pub fn positive(text: &str) -> Result<NonZeroU32, BadValue> {
    or_advise(text.trim().parse().ok(), "a whole number from 1 to 4294967295")
}

/// Parses a server's weight.
pub fn weight(text: &str) -> Result<NonZeroU32, BadValue> {
    or_advise(
        positive(text).ok().filter(|weight| *weight <= MAX_WEIGHT),
        "a whole number from 1 to 65535",
    )
}

/// Parses a whole number.
pub fn whole(text: &str) -> Result<u32, BadValue> {
    or_advise(text.trim().parse().ok(), "a whole number from 0 to 4294967295")
}

/// Makes a parser that takes "off", which gives `None`, and whatever `read` takes.
pub fn or_off<T>(
    read: fn(&str) -> Result<T, BadValue>,
) -> impl Fn(&str) -> Result<Option<T>, BadValue> + Clone {
    move |text| match word(text).as_str() {
        "off" | "none" | "false" => Ok(None),
        _ => read(text).map(Some).map_err(|BadValue(advice)| BadValue(advice + ", or off")),
    }
}

/// Parses a multiple of a fair share, written as a factor or a percentage.
pub fn bound(text: &str) -> Result<f64, BadValue> {
    let factor = match text.trim().strip_suffix('%') {
        Some(percent) => percent.trim().parse().map(|percent: f64| percent / 100.0),
        None => text.trim().parse(),
    };
    let factor = factor.ok().filter(|factor| BOUNDS.contains(factor));
    or_advise(factor, "a factor from 1 to 100, such as 1.25 or 125%")
}

/// Parses a built-in policy, by our name or by HAProxy's or nginx's.
pub fn policy(text: &str) -> Result<Policy, BadValue> {
    match word(text).as_str() {
        "leastconnections" | "leastconn" => Ok(Policy::LeastConnections),
        "roundrobin" => Ok(Policy::RoundRobin),
        "random" => Ok(Policy::Random),
        "responsetime" => Ok(Policy::ResponseTime),
        "hash" => Ok(Policy::Hash),
        _ => or_advise(None, "least-connections, round-robin, random, response-time or hash"),
    }
}

/// Parses a breaker's mode. "on" and "off" are refused, because they could mean either the breaker or the circuit.
pub fn breaker_mode(text: &str) -> Result<BreakerMode, BadValue> {
    match word(text).as_str() {
        "auto" => Ok(BreakerMode::Auto),
        "open" => Ok(BreakerMode::Open),
        "closed" | "close" => Ok(BreakerMode::Closed),
        _ => or_advise(None, "auto, open (no traffic) or closed (never trips)"),
    }
}

/// `connections` or `work`.
pub fn balance(text: &str) -> Result<Balance, BadValue> {
    match word(text).as_str() {
        "connections" => Ok(Balance::Connections),
        "work" => Ok(Balance::Work),
        _ => or_advise(None, "connections or work"),
    }
}

fn word(text: &str) -> String {
    text.trim().to_lowercase().replace(['-', '_', ' '], "")
}

/// Parses a rate of moves, in sessions a second.
pub fn pace(text: &str) -> Result<f64, BadValue> {
    let pace = text.trim().trim_end_matches("/s").parse().ok();
    let pace = pace.filter(|pace| PACES.contains(pace));
    or_advise(pace, "a number of sessions a second, from 0.01 to 1000000")
}

/// Parses a percentage into a fraction. The sign is required, because `1` could mean a hundredth or the whole.
pub fn percentage(text: &str) -> Result<f64, BadValue> {
    let number = text.trim().strip_suffix('%').or((text.trim() == "0").then_some("0"));
    let number = number.and_then(|number| number.trim().parse::<f64>().ok());
    let fraction = number.map(|number| number / 100.0).filter(|part| (0.0..=1.0).contains(part));
    or_advise(fraction, "a percentage with its sign, from 0% to 100%")
}

/// Parses a number of bytes, with its unit.
pub fn size(text: &str) -> Result<usize, BadValue> {
    let size: ByteSize = or_advise(text.trim().parse().ok(), "a size such as 64KiB or 8MiB")?;
    let size = usize::try_from(size.as_u64()).ok().filter(|size| SIZES.contains(size));
    size.ok_or_else(|| BadValue("it must be from 1KiB to 1GiB".into()))
}

/// Parses a limit on memory, which may be larger than any one [`size`].
pub fn memory_size(text: &str) -> Result<usize, BadValue> {
    let size: ByteSize = or_advise(text.trim().parse().ok(), "a size such as 256MiB or 4GiB")?;
    let size = usize::try_from(size.as_u64()).ok().filter(|size| *size >= 1 << 20);
    size.ok_or_else(|| BadValue("it must be at least 1MiB".into()))
}

/// Parses the limit on a hello's size.
pub fn hello_size(text: &str) -> Result<usize, BadValue> {
    let size = Some(size(text)?).filter(|size| *size >= MIN_HELLO);
    size.ok_or_else(|| BadValue("it must be at least 8KiB, so that a session's state fits".into()))
}

/// Parses "on" or "off".
pub fn switch(text: &str) -> Result<bool, BadValue> {
    match text.trim().to_lowercase().as_str() {
        "on" | "true" | "yes" | "1" => Ok(true),
        "off" | "false" | "no" | "0" => Ok(false),
        _ => or_advise(None, "on or off"),
    }
}
