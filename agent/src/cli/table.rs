//! Tables and lists for people. Every cell may hold others' text.

use std::time::{Duration, SystemTime};

use comfy_table::{ContentArrangement, presets::NOTHING};
use mcpward_worker::store;

/// Neither control characters nor invisible ones reach the terminal.
pub fn plain(text: &str) -> String {
    let spell = |c: char| {
        if matches!(c, '"' | '\'' | '\\') { c.into() } else { c.escape_debug().to_string() }
    };
    text.chars().map(spell).collect()
}

/// Cut to this many characters.
pub fn short(text: &str, width: usize) -> String {
    match text.char_indices().nth(width - 1) {
        Some((end, _)) if text[end..].chars().nth(1).is_some() => format!("{}…", &text[..end]),
        _ => text.to_owned(),
    }
}

pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = comfy_table::Table::new();
    table.load_style(NOTHING).set_content_arrangement(ContentArrangement::Disabled);
    table.add_rows((!header.is_empty()).then_some(header));
    table.add_rows(rows.into_iter().map(|row| {
        row.iter()
            .map(|cell| if cell.is_empty() { "-".into() } else { plain(cell) })
            .collect::<Vec<_>>()
    }));
    table.column_iter_mut().for_each(|column| {
        column.set_padding((0, 2));
    });
    table.trim_fmt() + "\n"
}

/// Labels and their values. One without a value is left out.
pub fn facts<'a>(facts: impl IntoIterator<Item = (&'a str, String)>) -> String {
    table(
        &[],
        facts
            .into_iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(label, value)| vec![format!("{label}:"), value]),
    )
}

pub fn timestamp(micros: i64) -> String {
    humantime::format_rfc3339_seconds(store::time(micros)).to_string()
}

/// `1 call`, `2 calls`.
pub fn count(number: i64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A time in UTC, a date, or how long ago. For clap.
pub fn moment(text: &str) -> Result<i64, String> {
    let text = text.trim();
    let ago = |age: Duration| SystemTime::now().checked_sub(age).unwrap_or(SystemTime::UNIX_EPOCH);
    let time = humantime::parse_rfc3339_weak(&text.to_uppercase())
        .or_else(|_| humantime::parse_rfc3339_weak(&format!("{text} 00:00:00")))
        .or_else(|_| humantime::parse_duration(text.trim_end_matches("ago")).map(ago));
    time.map(store::micros).map_err(|_| "give an age such as 90m or 7d, a date such as 2027-01-31, or a time in UTC such as 2027-01-31T09:00:00Z".into())
}
