//! Small values that come out of the database and go into the API and the pages.

use std::{
    fmt,
    net::IpAddr,
    ops::Deref,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::DeserializeOwned};

use crate::failure::{Failure, Outcome};

pub const SECOND: i64 = 1_000_000;
pub const HOUR: i64 = 3600 * SECOND;
pub const DAY: i64 = 24 * HOUR;

/// Stored as microseconds since 1970, and shown as in RFC 3339.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[schemars(inline, with = "String", extend("format" = "date-time", "description" = "In UTC."))]
pub struct Time(pub i64);

impl Time {
    pub fn now() -> Self {
        Self(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64)
    }

    /// By a host's clock, which may be wrong.
    pub fn reported(micros: i64) -> Self {
        Self(micros.clamp(0, Self::now().0))
    }

    pub fn ago(&self) -> String {
        match Self::now().0 - self.0 {
            ..60_000_000 => "just now".into(),
            age @ ..HOUR => format!("{} min ago", age / (60 * SECOND)),
            age if age < 2 * DAY => format!("{} h ago", age / HOUR),
            age => format!("{} days ago", age / DAY),
        }
    }
}

impl fmt::Display for Time {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_micros(self.0.unsigned_abs()))
            .fmt(formatter)
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A column that holds JSON.
#[derive(Clone, Default, Serialize, JsonSchema)]
#[serde(transparent)]
#[schemars(inline)]
pub struct Stored<T>(pub T);

impl<'de, T: DeserializeOwned> Deserialize<'de> for Stored<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        serde_json::from_str(&String::deserialize(deserializer)?)
            .map(Self)
            .map_err(serde::de::Error::custom)
    }
}

impl<T> Deref for Stored<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ById {
    pub id: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Nothing {}

/// So many bytes, in hexadecimal.
pub fn random(bytes: usize) -> String {
    let mut random = vec![0; bytes];
    // The library aborts where the system has no randomness, and never returns an error.
    let _ = aws_lc_rs::rand::fill(&mut random);
    hex::encode(random)
}

/// A stranger's text, cut short. What could break a line, or turn the text round it, is marked.
pub fn tidy(text: &str, max_chars: usize) -> String {
    let is_unsafe = |c: char| {
        c.is_control()
            || matches!(c, '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.trim().chars().take(max_chars).map(|c| if is_unsafe(c) { '\u{fffd}' } else { c }).collect()
}

/// The same at its full length, for what has to be stored as it came.
pub fn marked(text: impl fmt::Display) -> String {
    tidy(&text.to_string(), usize::MAX)
}

/// A line that a person typed.
pub fn typed(field: &str, text: &str, max_chars: usize) -> Outcome<String> {
    let line = text.split_whitespace().collect::<Vec<_>>().join(" ");
    match line.chars().count() {
        length if length > max_chars => {
            Err(Failure::invalid(format!("`{field}` may have at most {max_chars} characters")))
        }
        _ => Ok(tidy(&line, max_chars)),
    }
}

/// For `LIKE … ESCAPE '!'`.
pub fn containing(text: &str) -> String {
    format!(
        "%{}%",
        text.trim().to_lowercase().replace('!', "!!").replace('%', "!%").replace('_', "!_")
    )
}

pub fn is_loopback(host: &str) -> bool {
    host == "localhost"
        || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
}
