//! Finds secrets, personal data and health data in decoded text, precisely enough to act on.

use std::{collections::HashSet, ops::Range, sync::LazyLock};

use regex::{Regex, RegexSet};

use super::fixed;
use crate::json::Value;

/// Where two overlap, the earlier kind wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    BearerToken,
    ApiKey,
    Diagnosis,
    MedicalRecord,
    Email,
    CreditCard,
    Ssn,
    Phone,
}

impl Kind {
    pub fn label(self) -> &'static str {
        match self {
            Self::BearerToken => "BEARER_TOKEN",
            Self::ApiKey => "API_KEY",
            Self::Diagnosis => "DIAGNOSIS",
            Self::MedicalRecord => "MEDICAL_RECORD",
            Self::Email => "EMAIL",
            Self::CreditCard => "CREDIT_CARD",
            Self::Ssn => "SSN",
            Self::Phone => "PHONE",
        }
    }

    fn is_secret(self) -> bool {
        self <= Self::ApiKey
    }
}

/// The part to hide is each pattern's first group. Masking uses these too.
pub(super) const PRIVATE_KEY: &str =
    r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY.*?(?:-----END [A-Z ]*-----|$))";
pub(super) const CLOUD_KEY: &str =
    r"(?-u:\b((?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{30,}|ya29\.[\w.-]{20,}|SG\.[\w.-]{30,}))";
pub(super) const JWT: &str = r"(?-u:\b(eyJ[\w-]{5,}\.[\w-]{5,}\.[\w-]*))";
pub(super) const EMAIL: &str =
    r"([A-Za-z0-9._%+-]+@[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)*\.[A-Za-z]{2,})";
pub(super) const SSN: &str = r"(?-u:\b)([0-9]{3}-[0-9]{2}-[0-9]{4})(?-u:\b)";

/// A match, with all of the text round it and what the key above says of it.
struct Candidate<'a> {
    text: &'a str,
    span: Range<usize>,
    hint: Hint,
}

type Confirm = fn(&Candidate) -> bool;

const DETECTORS: [(Kind, &str, Confirm); 12] = [
    (Kind::BearerToken, r"(?-u:\b((?i:bearer)\s+[\w.~+/=-]{20,}))", has_a_long_run),
    (Kind::ApiKey, PRIVATE_KEY, |_| true),
    (Kind::ApiKey, CLOUD_KEY, |_| true),
    (Kind::ApiKey, JWT, |_| true),
    (
        Kind::ApiKey,
        r"(?-u:\b((?:(?i:[spr]k|api|secret|token)_|sk-|(?:gh[pousr]|github_pat|hf|npm|whsec|shpat|sbp|lin_api|dop_v1)_|(?:glpat|xox[a-z]|xapp|pypi)-)[\w-]{16,}))",
        has_a_long_run,
    ),
    (Kind::ApiKey, r"://[^\s/:@]+:([^\s/:@$<{\[*]{3,})@", |_| true),
    (
        Kind::Diagnosis,
        r#"(?-u:\b)((?i-u:diagnos[ie]s"?\s*[:=]|diagnosed with)\s*[^\n.;]{1,200})"#,
        |_| true,
    ),
    (
        Kind::MedicalRecord,
        r"(?i-u:\b((?:MRN|medical record(?: number| no\.?)?|patient id)[\s:#=-]*[a-z]{0,4}-?[0-9][a-z0-9-]{3,}))",
        |_| true,
    ),
    (Kind::Email, EMAIL, is_a_mailbox),
    (
        Kind::CreditCard,
        r"(?-u:\b)([2-6][0-9]{12,18}|[2-6][0-9]{3}(?:[ -][0-9]{4}){3}|3[0-9]{3}[ -][0-9]{6}[ -][0-9]{4,5})(?-u:\b)",
        is_a_card,
    ),
    (Kind::Ssn, SSN, stands_alone),
    (
        Kind::Phone,
        r"(?-u:\b)((?:1[-. ]?\(?)?[2-9][0-9]{2}\)?[-. ]?[0-9]{3}[-. ]?[0-9]{4})(?-u:\b)|(\+[2-9](?:[ ().-]{0,2}[0-9]){8,14})(?-u:\b)",
        is_a_phone,
    ),
];

static ANY: LazyLock<Option<RegexSet>> =
    LazyLock::new(|| RegexSet::new(DETECTORS.map(|(_, pattern, _)| pattern)).ok());
static EACH: LazyLock<[Regex; DETECTORS.len()]> =
    LazyLock::new(|| DETECTORS.map(|(_, pattern, _)| fixed(pattern)));

/// What a value's key says of it.
#[derive(Clone, Copy, PartialEq)]
enum Hint {
    None,
    /// An id, a size or the like, whose digits mean nothing.
    Serial,
    Is(Kind),
}

impl Hint {
    fn of(key: &str) -> Self {
        let lower = key.to_ascii_lowercase().replace(['_', '-', ' '], "");
        let ends = |words: &[&str]| words.iter().any(|word| lower.ends_with(word));
        match &*lower {
            "diagnosis" | "diagnoses" => Self::Is(Kind::Diagnosis),
            "mrn" | "medicalrecord" | "medicalrecordnumber" => Self::Is(Kind::MedicalRecord),
            "ssn" | "socialsecuritynumber" => Self::Is(Kind::Ssn),
            _ if ends(&["phone", "phonenumber", "mobile", "fax"]) || lower == "tel" => {
                Self::Is(Kind::Phone)
            }
            _ if ends(&["card", "cardnumber"]) || lower == "pan" => Self::Is(Kind::CreditCard),
            _ if ends(&[
                "id",
                "ids",
                "size",
                "bytes",
                "offset",
                "cursor",
                "order",
                "ordernumber",
                "timestamp",
                "version",
            ]) =>
            {
                Self::Serial
            }
            _ => Self::None,
        }
    }
}

impl Candidate<'_> {
    fn found(&self) -> &str {
        &self.text[self.span.clone()]
    }

    fn is_bare_number(&self) -> bool {
        self.found().bytes().all(|byte| byte.is_ascii_digit())
    }
}

/// Names made of words, such as `token_refresh_interval_seconds`, have none.
fn has_a_long_run(candidate: &Candidate) -> bool {
    let body = candidate.found().split_once(['_', '-', ' ']).map_or("", |(_, body)| body);
    let has =
        |class: fn(&u8) -> bool| body.as_bytes().iter().filter(|byte| class(byte)).count() >= 3;
    body.split(|c: char| !c.is_ascii_alphanumeric()).any(|run| run.len() >= 16)
        || (has(u8::is_ascii_digit)
            && (has(u8::is_ascii_uppercase)
                || body.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')))
}

/// `git@host:repository`, `ssh://user@host` and `icon@2x.png` are none.
fn is_a_mailbox(candidate: &Candidate) -> bool {
    let (before, found) = (&candidate.text[..candidate.span.start], candidate.found());
    !before.ends_with("://")
        && !found.starts_with("git@")
        && ![".png", ".jpg", ".svg", ".webp", ".gif", ".service"]
            .iter()
            .any(|end| found.ends_with(end))
}

/// It is no part of a UUID, a version, a fraction or a path.
fn stands_alone(candidate: &Candidate) -> bool {
    let (before, after) = (
        &candidate.text.as_bytes()[..candidate.span.start],
        &candidate.text.as_bytes()[candidate.span.end..],
    );
    let joins = |joint: &u8, beyond: &u8| {
        matches!(joint, b'-' | b'.') && beyond.is_ascii_hexdigit() && !beyond.is_ascii_uppercase()
    };
    let is_joined = matches!(before, [.., beyond @ b'0'..=b'9', joint] if joins(joint, beyond))
        || matches!(after, [joint, beyond @ b'0'..=b'9', ..] if joins(joint, beyond));
    !is_joined
        && !(candidate.is_bare_number()
            && (candidate.hint == Hint::Serial
                || matches!(before.last(), Some(b'/' | b'#' | b'-'))))
}

fn is_a_card(candidate: &Candidate) -> bool {
    let digits = candidate
        .found()
        .bytes()
        .rev()
        .filter(u8::is_ascii_digit)
        .map(|digit| u32::from(digit - b'0'));
    let luhn: u32 = digits
        .zip([1, 2].into_iter().cycle())
        .map(|(digit, weight)| digit * weight / 10 + digit * weight % 10)
        .sum();
    luhn.is_multiple_of(10) && stands_alone(candidate)
}

fn is_a_phone(candidate: &Candidate) -> bool {
    // A North American exchange starts with 2 to 9.
    let is_dialable =
        || matches!(candidate.found().as_bytes(), [.., b'2'..=b'9', _, _, _, _, _, _]);
    stands_alone(candidate) && (!candidate.is_bare_number() || is_dialable())
}

/// In order, and without overlaps.
fn find(text: &str, hint: Hint) -> Vec<(Range<usize>, Kind)> {
    const SHORTEST: usize = 6;
    let Some(any) = ANY.as_ref().filter(|any| text.len() >= SHORTEST && any.is_match(text)) else {
        return Vec::new();
    };
    let mut found = Vec::new();
    for index in any.matches(text) {
        let (kind, _, confirm) = DETECTORS[index];
        let spans = EACH[index]
            .captures_iter(text)
            .filter_map(|groups| Some(groups.iter().skip(1).flatten().next()?.range()));
        found.extend(
            spans
                .filter(|span| confirm(&Candidate { text, span: span.clone(), hint }))
                .map(|span| (span, kind)),
        );
    }
    found.sort_by_key(|(span, kind)| (span.start, *kind));
    found.dedup_by(|(later, kind), (earlier, kept)| {
        let overlaps = later.start < earlier.end;
        if overlaps {
            (earlier.end, *kept) = (earlier.end.max(later.end), (*kind).min(*kept));
        }
        overlaps
    });
    found
}

/// A string, key or number to put in another's place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Rewrite {
    /// In the message.
    pub span: Range<usize>,
    pub text: String,
    pub kinds: Vec<Kind>,
}

pub(crate) fn first_secret(value: Value) -> Option<Kind> {
    let in_text = |text| {
        find(text, Hint::None).into_iter().map(|(_, kind)| kind).find(|kind| kind.is_secret())
    };
    let in_members =
        || value.entries().find_map(|(key, member)| in_text(key).or_else(|| first_secret(member)));
    value
        .as_str()
        .and_then(in_text)
        .or_else(|| value.items().find_map(first_secret))
        .or_else(in_members)
}

pub(crate) fn redact(value: Value) -> Vec<Rewrite> {
    let mut rewrites = Vec::new();
    walk(value, Hint::None, &mut rewrites);
    rewrites
}

fn walk(value: Value, hint: Hint, rewrites: &mut Vec<Rewrite>) {
    rewrites.extend(scalar(value, hint));
    value.items().for_each(|item| walk(item, hint, rewrites));
    let mut taken = None::<HashSet<String>>;
    for (key, member) in value.members() {
        let mut hint = Hint::of(key.as_str().unwrap_or_default());
        if let Some(mut rewrite) = scalar(key, Hint::Serial) {
            // Two keys must not become one.
            let taken = taken
                .get_or_insert_with(|| value.entries().map(|(key, _)| key.to_owned()).collect());
            while !taken.insert(rewrite.text.clone()) {
                rewrite.text += &format!("_{}", taken.len());
            }
            // What is filed under a person is likely to be theirs.
            hint = Hint::Is(Kind::Email);
            rewrites.push(rewrite);
        }
        walk(member, hint, rewrites);
    }
}

fn scalar(value: Value, hint: Hint) -> Option<Rewrite> {
    let is_whole_number = || value.raw().bytes().all(|byte| byte.is_ascii_digit());
    // A number becomes a string, which a server may refuse, so only its key can show it to be personal.
    let text = value
        .as_str()
        .or_else(|| (matches!(hint, Hint::Is(_)) && is_whole_number()).then(|| value.raw()))?;
    let digits = text.bytes().filter(u8::is_ascii_digit).count();
    let found = match hint {
        Hint::Is(kind @ (Kind::Diagnosis | Kind::MedicalRecord)) if !text.is_empty() => {
            vec![(0..text.len(), kind)]
        }
        Hint::Is(kind @ Kind::Ssn) if digits == 9 && text.len() <= 11 => {
            vec![(0..text.len(), kind)]
        }
        _ => find(text, hint),
    };
    let (mut redacted, mut position) = (String::new(), 0);
    for (span, kind) in &found {
        redacted += &format!("{}[REDACTED_{}]", &text[position..span.start], kind.label());
        position = span.end;
    }
    (!found.is_empty()).then(|| Rewrite {
        span: value.span(),
        text: redacted + &text[position..],
        kinds: found.iter().map(|(_, kind)| *kind).collect(),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::json::{Document, Edits, tests::seeded};

    fn redacted(value: &serde_json::Value) -> serde_json::Value {
        let text = value.to_string();
        let document = Document::parse(text.as_bytes()).unwrap();
        let mut edits = Edits::default();
        redact(document.root())
            .iter()
            .for_each(|rewrite| edits.rewrite(rewrite.span.clone(), &rewrite.text));
        let edited = edits.apply(document.root());
        assert!(Document::parse(edited.as_bytes()).is_ok(), "{edited}");
        serde_json::from_str(&edited).unwrap()
    }

    #[test]
    fn each_kind_is_redacted() {
        for (text, expected) in [
            ("to\nb.c+d@x.test.", "to\n[REDACTED_EMAIL]."),
            ("+44 20 7946 0958 or 415.555.2671", "[REDACTED_PHONE] or [REDACTED_PHONE]"),
            (
                "5555-5555-5555-4444 1 and 378282246310005",
                "[REDACTED_CREDIT_CARD] 1 and [REDACTED_CREDIT_CARD]",
            ),
            (
                "MRN: A1234567; diagnosed with type 2 diabetes. Well",
                "[REDACTED_MEDICAL_RECORD]; [REDACTED_DIAGNOSIS]. Well",
            ),
            ("sk_live_aaaaaaaaaaaaaaaaaaaaaaaa", "[REDACTED_API_KEY]"),
            ("postgres://me:hunter2@db.test/a", "postgres://me:[REDACTED_API_KEY]/a"),
        ] {
            assert_eq!(redacted(&json!([text])), json!([expected]));
        }
        let keyed =
            json!({"a@x.test": 1, "b@x.test": 2, "phone": 4155552671u64, "Diagnosis": ["flu"]});
        let expected = json!({"[REDACTED_EMAIL]": 1, "[REDACTED_EMAIL]_5": 2, "phone": "[REDACTED_PHONE]", "Diagnosis": ["[REDACTED_DIAGNOSIS]"]});
        assert_eq!(redacted(&keyed), expected);
    }

    #[test]
    fn ordinary_values_are_left_alone() {
        let ordinary = json!({
            "texts": [
                "1767225600 1767225600000 2027-01-01T02:38:53Z 3.1415926535",
                "550e8400-e29b-41d4-a716-446655440000 4111111111111112",
                "git@github.com:a/b.git icon@2x.png /pull/2025550143",
                "token_refresh_interval_seconds sk-learn-compatible-estimator the bearer of-this-long-and-sad-message",
                "postgres://me:${PASSWORD}@localhost/a, the diagnosis of a fault",
            ],
            "comment_id": "2025550143",
            "limit": 2147483648u64,
        });
        assert_eq!(redacted(&ordinary), ordinary);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn no_neighbour_hides_an_address(before in "[ é\n\t\"(:,]{0,3}", after in "[ é\n\")\\\\,]{0,3}") {
            let (key, value) = (format!("{before}pat@x.test"), format!("{before}000-12-3456{after}"));
            let text = redacted(&json!({key: [value]})).to_string();
            prop_assert!(!text.contains("pat@") && !text.contains("3456"), "{}", text);
        }
    }
}
