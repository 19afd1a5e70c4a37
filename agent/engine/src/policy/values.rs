//! Single values in a policy file. Each is checked as it is read, so its error has a position.

use std::{borrow::Cow, collections::BTreeMap, fmt, marker::PhantomData};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, SeqAccess, Visitor},
};

use crate::web::{HostPattern, UrlPattern};

/// Reads a string and hands it to a check.
struct Checked<F>(&'static str, F);

impl<T, F: FnOnce(&str) -> Result<T, String>> Visitor<'_> for Checked<F> {
    type Value = T;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.0)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        self.1(text).map_err(E::custom)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

macro_rules! schema {
    ($type:ty, $schema:tt) => {
        impl JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    };
}

/// Text that is not empty, without the blanks round it.
pub(crate) struct Text(pub String);

schema!(Text, {"type": "string", "minLength": 1});

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(Checked("text", |text: &str| match text.trim() {
            "" => Err("this value is empty".into()),
            text => Ok(Self(text.to_owned())),
        }))
    }
}

/// A value that is one string, checked by `$parse`.
macro_rules! parsed {
    ($name:ident($inner:ty), $expected:literal, $parse:expr) => {
        pub(crate) struct $name(pub $inner);

        schema!($name, {"type": "string", "description": $expected});

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_str(Checked($expected, $parse)).map(Self)
            }
        }
    };
}

parsed!(Url(UrlPattern), "an http or https URL", UrlPattern::parse);
parsed!(Host(HostPattern), "a host, with or without a port", HostPattern::parse);
parsed!(Header(http::HeaderName), "the name of an HTTP header", |text: &str| text
    .trim()
    .parse()
    .map_err(|_| "this is not the name of a header".to_owned()));

/// A switch with nothing after it is a slip, and must not read as off.
pub(super) fn switch<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    Option::deserialize(deserializer)?
        .ok_or_else(|| de::Error::custom("this switch needs `true` or `false`"))
}

/// A key that is there must have a value: an entry would match more with it left out.
pub(super) fn optional_text<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<String>, D::Error> {
    Ok(Some(Text::deserialize(deserializer)?.0))
}

pub(super) fn digest<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<String>, D::Error> {
    deserializer.deserialize_str(Checked("a SHA-256 digest", |text: &str| {
        let text = text.trim().to_ascii_lowercase();
        let digits = text.strip_prefix("sha256:").unwrap_or(&text);
        if digits.len() == 64 && digits.bytes().all(|digit| digit.is_ascii_hexdigit()) {
            Ok(Some(digits.to_owned()))
        } else {
            Err("a SHA-256 digest is 64 hexadecimal digits, as `sha256sum` prints it".into())
        }
    }))
}

/// A name or a version, which changes nothing.
pub(crate) struct Label;

schema!(Label, {"type": ["string", "number"]});

impl<'de> Deserialize<'de> for Label {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Checked("text or a number", |_: &str| Ok(Self)))
    }
}

pub(crate) fn word<'de, D: Deserializer<'de>, T: Copy>(
    deserializer: D,
    all: &[T],
    key: fn(T) -> &'static str,
) -> Result<T, D::Error> {
    deserializer.deserialize_str(Checked("a word", |text: &str| {
        all.iter().copied().find(|&word| key(word).eq_ignore_ascii_case(text.trim())).ok_or_else(
            || {
                let words: Vec<_> = all.iter().map(|&word| format!("`{}`", key(word))).collect();
                format!("unknown value `{text}`, expected one of {}", words.join(", "))
            },
        )
    }))
}

pub(crate) struct Pattern(pub regex::Regex);

schema!(Pattern, {"type": "string", "format": "regex", "minLength": 1});

impl<'de> Deserialize<'de> for Pattern {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(Checked("a regular expression", |text: &str| {
            if text.is_empty() {
                return Err("an empty pattern would match everything".into());
            }
            if text.contains('\u{8}') {
                return Err(
                    r"between double quotes `\b` is a backspace; write `\\b` for a word boundary"
                        .into(),
                );
            }
            regex::Regex::new(text).map(Self).map_err(|error| {
                let error = error.to_string();
                let cause = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
                format!("invalid pattern: {cause}")
            })
        }))
    }
}

/// A command's arguments: a list, or one string that is split as a shell would split it.
#[derive(Clone)]
pub(crate) struct Arguments {
    pub words: Vec<String>,
    /// The one string, which also matches the arguments joined by spaces.
    pub line: Option<String>,
}

schema!(Arguments, {
    "description": "All of the arguments, as one string or a list. If absent, any arguments match.",
    "type": ["string", "array"],
    "items": {"type": ["string", "number"]},
});

impl<'de> Deserialize<'de> for Arguments {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ArgumentsVisitor)
    }
}

struct ArgumentsVisitor;

struct Word(String);

impl<'de> Deserialize<'de> for Word {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(Checked("an argument", |text: &str| Ok(Self(text.to_owned()))))
    }
}

impl<'de> Visitor<'de> for ArgumentsVisitor {
    type Value = Arguments;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a string or a list of strings")
    }

    fn visit_str<E: de::Error>(self, line: &str) -> Result<Arguments, E> {
        let words = shlex::split(line)
            .unwrap_or_else(|| line.split_whitespace().map(str::to_owned).collect());
        Ok(Arguments { words, line: Some(line.trim().to_owned()) })
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Arguments, A::Error> {
        let mut words = Vec::new();
        while let Some(Word(word)) = items.next_element()? {
            words.push(word);
        }
        Ok(Arguments { words, line: None })
    }
}

/// Reads a map whose keys must differ. By default the last of two equal keys would silently win.
pub(super) fn unique_keys<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<BTreeMap<String, T>, D::Error> {
    struct Unique<T>(PhantomData<T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for Unique<T> {
        type Value = BTreeMap<String, T>;

        fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
            formatter.write_str("a section with a key for each server")
        }

        fn visit_none<E>(self) -> Result<Self::Value, E> {
            Ok(BTreeMap::new())
        }

        fn visit_some<D: Deserializer<'de>>(
            self,
            deserializer: D,
        ) -> Result<Self::Value, D::Error> {
            deserializer.deserialize_map(self)
        }

        fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
            let mut map = BTreeMap::new();
            while let Some(Text(key)) = entries.next_key()? {
                if map.contains_key(&key) {
                    return Err(de::Error::custom(format!("the server `{key}` is listed twice")));
                }
                map.insert(key, entries.next_value()?);
            }
            Ok(map)
        }
    }

    deserializer.deserialize_option(Unique(PhantomData))
}
