//! A setting, and the formats in which values are typed and shown.

use std::num::NonZeroU32;
use std::time::Duration;

use humantime::format_duration;

use super::value::{self, BadValue, or_off};

/// One setting, of the type `T`.
#[derive(Debug)]
pub struct Setting<T> {
    /// Its name, as a flag and as a key.
    pub name: &'static str,
    /// Its value where nothing sets it.
    pub default: fn() -> T,
    pub(super) format: Format<T>,
}

impl<T> Setting<T> {
    /// Reads a value as it was typed, if that is within the setting's range.
    pub fn parse(&self, text: &str) -> Result<T, BadValue> {
        (self.format.parse)(text)
    }

    /// Its default, as it would be typed.
    pub fn default_text(&self) -> String {
        (self.format.show)(&(self.default)())
    }

    /// What stands for its value in a command's help, such as `TIME`.
    pub fn placeholder(&self) -> &'static str {
        self.format.placeholder
    }
}

#[derive(Debug)]
pub(super) struct Format<T> {
    pub(super) placeholder: &'static str,
    pub(super) parse: fn(&str) -> Result<T, BadValue>,
    pub(super) show: fn(&T) -> String,
}

pub(super) const WHOLE: Format<u32> =
    Format { placeholder: "N", parse: value::whole, show: u32::to_string };
pub(super) const POSITIVE: Format<NonZeroU32> =
    Format { placeholder: "N", parse: value::positive, show: NonZeroU32::to_string };
pub(super) const TIME: Format<Duration> = Format {
    placeholder: "TIME",
    parse: value::time,
    show: |time| format_duration(*time).to_string(),
};
pub(super) const PERCENTAGE: Format<f64> = Format {
    placeholder: "PERCENT",
    parse: value::percentage,
    show: |fraction| format!("{}%", fraction * 100.0),
};
pub(super) const SIZE: Format<usize> = Format {
    placeholder: "SIZE",
    parse: value::size,
    show: |bytes| match bytes % (1 << 20) {
        0 => format!("{}MiB", bytes >> 20),
        _ => format!("{}KiB", bytes >> 10),
    },
};
pub(super) const POSITIVE_OR_OFF: Format<Option<NonZeroU32>> = Format {
    placeholder: "N",
    parse: |text| or_off(value::positive)(text),
    show: |limit| show_or_off(limit, POSITIVE.show),
};
pub(super) const TIME_OR_OFF: Format<Option<Duration>> = Format {
    placeholder: "TIME",
    parse: |text| or_off(value::time)(text),
    show: |time| show_or_off(time, TIME.show),
};

pub(super) fn show_or_off<T>(value: &Option<T>, show: fn(&T) -> String) -> String {
    value.as_ref().map_or("off".into(), show)
}

/// Converts a constant `n`, which must not be 0.
pub(super) const fn positive(n: u32) -> NonZeroU32 {
    NonZeroU32::MIN.saturating_add(n.saturating_sub(1))
}
