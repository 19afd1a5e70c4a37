//! Credentials and health data, which start with a known word.

use std::sync::LazyLock;

use regex::bytes::Regex;

use super::{Kind, Search};
use crate::detect::{fixed_bytes, words::Words};

#[derive(Clone, Copy)]
enum Start {
    /// A token with at least so many characters after this.
    Token(usize),
    Jwt,
    PrivateKey,
    Bearer,
    Basic,
    /// Part of a name such as `client_secret`, or the start of a token such as `secret_…`.
    Name,
    Health,
}

const STARTS: [(&str, Start); 8] = [
    (": Basic ", Start::Basic),
    (
        "sk-,sk_,pk_,rk_,api_,ghp_,gho_,ghu_,ghs_,ghr_,github_pat_,glpat-,hf_,npm_,whsec_,shpat_,sbp_,lin_api_,dop_v1_,xox,xapp-,pypi-,gsk_,xai-,pplx-,r8_,ntn_,hvs.,GOCSPX-,AKIA,ASIA",
        Start::Token(16),
    ),
    ("AIza,ya29.,SG.", Start::Token(30)),
    ("eyJ", Start::Jwt),
    ("-----BEGIN ", Start::PrivateKey),
    ("bearer", Start::Bearer),
    ("pass,pwd,secret,token,key", Start::Name),
    ("diagnos,mrn,medical r,patient i", Start::Health),
];

static SEARCH: LazyLock<Words<Start>> = LazyLock::new(|| Words::new(STARTS.into_iter()));

static HEALTH: LazyLock<Regex> = LazyLock::new(|| {
    fixed_bytes(
        r#"(?i)^(?:((?-u:diagnos[ie]s"?\s{0,9}[:=]|diagnosed with)(?-u:\s{0,9})[^\n.;]{1,200})|(?-u:(?:MRN|medical record(?: number| no\.?)?|patient id)[\s:#=-]{0,9}[a-z]{0,4}-?[0-9][a-z0-9-]{3,40}))"#,
    )
});

fn is_token(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-')
}

/// Letters, with as many vowels as a language has.
fn is_words(run: &[u8]) -> bool {
    let vowels = run.iter().filter(|byte| b"aeiouy".contains(&byte.to_ascii_lowercase())).count();
    run.iter().all(u8::is_ascii_alphabetic) && (30..=60).contains(&(vowels * 100 / run.len()))
}

/// Names made of words, such as `token_refresh_interval_seconds`, are not.
fn is_random(body: &[u8]) -> bool {
    let has = |class: fn(&u8) -> bool| body.iter().filter(|byte| class(byte)).count() >= 3;
    body.split(|byte| !byte.is_ascii_alphanumeric()).any(|run| run.len() >= 16 && !is_words(run))
        || (has(u8::is_ascii_digit)
            && (has(u8::is_ascii_uppercase)
                || body.iter().all(|byte| byte.is_ascii_hexdigit() || *byte == b'-')))
}

/// A page's token is no secret, so `token` by itself does not count.
pub(crate) fn is_a_secret_key(name: &[u8]) -> bool {
    const ENDINGS: [&str; 16] = [
        "password",
        "passwd",
        "pwd",
        "secret",
        "apikey",
        "secretkey",
        "accesskey",
        "privatekey",
        "accountkey",
        "accesstoken",
        "authtoken",
        "refreshtoken",
        "sessiontoken",
        "apitoken",
        "bottoken",
        "privatetoken",
    ];
    if name.len() > 5 && name[name.len() - 5..].eq_ignore_ascii_case(b"_pass") {
        return true;
    }
    let letters = || {
        name.iter().rev().filter(|byte| !matches!(byte, b'_' | b'-')).map(u8::to_ascii_lowercase)
    };
    matches!(letters().next(), Some(b'd' | b't' | b'y' | b'n'))
        && name != b"PWD"
        && ENDINGS.iter().any(|ending| letters().take(ending.len()).eq(ending.bytes().rev()))
}

/// It is neither a variable, a path, nor hidden already.
pub(crate) fn is_a_secret_value(value: &[u8]) -> bool {
    value.len() >= 6 && !b"$<{[*%/".contains(&value[0])
}

impl Search<'_> {
    pub(super) fn literals(&mut self) {
        let mut position = 0;
        SEARCH.find(self.text, |start, word, kind| {
            if start < position {
                return;
            }
            let (end, starts_a_word) =
                (start + word.len(), !self.before(start, 1).is_ascii_alphanumeric());
            let is_exact = || self.text[start..end] == *word || word.ends_with(b"_");
            position = match kind {
                Start::Token(least) if starts_a_word && is_exact() => self.token(start, end, least),
                Start::Jwt if starts_a_word && is_exact() => self.jwt(start),
                Start::PrivateKey => self.private_key(start, end),
                Start::Bearer if starts_a_word => self.bearer(start, end),
                Start::Name
                    if self.at(end) == b'_'
                        && starts_a_word
                        && matches!(word, b"secret" | b"token") =>
                {
                    self.token(start, end + 1, 16)
                }
                Start::Name => self.assignment(end),
                Start::Basic if self.text[..start].ends_with(b"uthorization") => self.basic(end),
                Start::Health if starts_a_word => self.health(start),
                _ => 0,
            };
        });
    }

    /// Each of these returns how far it has read.
    fn token(&mut self, start: usize, body: usize, least: usize) -> usize {
        let is_dotted = self.at(body - 1) == b'.';
        let end = self.run(body, |byte| is_token(byte) || (is_dotted && byte == b'.'));
        let end = self.run_back(end, end - body, |byte| byte == b'.');
        if end - body >= least && is_random(&self.text[body..end]) {
            self.add(start..end, Kind::ApiKey);
            return end;
        }
        self.assignment(end).max(end)
    }

    fn jwt(&mut self, start: usize) -> usize {
        let end = self.run(start, |byte| is_token(byte) || byte == b'.');
        let mut parts = self.text[start..end].split(|&byte| byte == b'.').map(<[u8]>::len);
        if let (Some(head @ 8..), Some(claims @ 5..), Some(signature)) =
            (parts.next(), parts.next(), parts.next())
        {
            self.add(start..start + head + claims + signature + 2, Kind::ApiKey);
        }
        end
    }

    fn private_key(&mut self, start: usize, name: usize) -> usize {
        let end = self.run(name, |byte| byte.is_ascii_uppercase() || byte == b' ');
        let is_quoted = b"'\"`".contains(&self.at(self.run(end, |byte| byte == b'-')));
        if is_quoted || memchr::memmem::find(&self.text[name..end], b"PRIVATE KEY").is_none() {
            return end;
        }
        let last = memchr::memmem::find(&self.text[end..], b"-----END ");
        let end = last.map_or(self.text.len(), |last| {
            self.run(
                self.run(end + last + 5, |byte| byte.is_ascii_uppercase() || byte == b' '),
                |byte| byte == b'-',
            )
        });
        self.add(start..end, Kind::ApiKey);
        end
    }

    fn bearer(&mut self, start: usize, word_end: usize) -> usize {
        let body = self.run(word_end, |byte| byte.is_ascii_whitespace());
        if body == word_end {
            return 0;
        }
        let end = self.run(body, |byte| is_token(byte) || b".~+/=".contains(&byte));
        if end - body >= 20 && is_random(&self.text[body..end]) {
            self.add(start..end, Kind::BearerToken);
            return end;
        }
        body
    }

    fn basic(&mut self, start: usize) -> usize {
        let end = self.run(start, |byte| byte.is_ascii_alphanumeric() || b"+/=".contains(&byte));
        if end - start >= 12 {
            self.add(start..end, Kind::Secret);
        }
        end
    }

    /// `within` is in the name of `name = value`.
    fn assignment(&mut self, within: usize) -> usize {
        const LONGEST_NAME: usize = 64;
        if !self.wanted.kinds.has(Kind::Secret) {
            return 0;
        }
        let name_end = within
            + self.text[within..]
                .iter()
                .take(LONGEST_NAME)
                .take_while(|&&byte| is_token(byte))
                .count();
        let name = &self.text[self.run_back(name_end, LONGEST_NAME, is_token)..name_end];
        if !is_a_secret_key(name) {
            return 0;
        }
        let padding = |byte| b"\\\"' ".contains(&byte);
        let sign = match self.run(name_end, padding) {
            sign if matches!(self.at(sign), b'=' | b':') => sign,
            _ if self.at(name_end) == b'>'
                || (name.starts_with(b"--")
                    && self.at(name_end) == b' '
                    && self.at(name_end + 1) != b'-') =>
            {
                name_end
            }
            _ => return 0,
        };
        let start = self.run(sign + 1, padding);
        let quote = Some(self.before(start, 1)).filter(|byte| b"\"'".contains(byte));
        let end = match quote {
            Some(quote) => self.run(start, |byte| byte >= b' ' && byte != quote && byte != b'\\'),
            None => self.run(start, |byte| byte > b' ' && !b"\\\"'&,;<".contains(&byte)),
        };
        let value = &self.text[start..end];
        let has_digit = value.iter().any(u8::is_ascii_digit);
        // In a program, `password = read_password()` names a value and is none. A label has blanks.
        let is_literal = match quote {
            Some(_) => has_digit || !value.contains(&b' '),
            None => {
                !value.ends_with(b")")
                    && (has_digit
                        || (sign == name_end
                            && start == sign + 1
                            && self.at(sign) == b'='
                            && !value.contains(&b'.')
                            && !value.contains(&b'(')))
            }
        };
        if is_literal && is_a_secret_value(value) {
            self.add(start..end, Kind::Secret);
        }
        // A token of a known format may be within it.
        if value.len() <= 512 { start } else { end }
    }

    fn health(&mut self, start: usize) -> usize {
        let groups = self
            .wanted
            .kinds
            .has(Kind::Diagnosis)
            .then(|| HEALTH.captures(&self.text[start..]))
            .flatten();
        let Some(groups) = groups else {
            return 0;
        };
        let end = start + groups.get_match().end();
        // A program's declaration.
        let first = groups
            .get_match()
            .as_bytes()
            .split(|byte| !byte.is_ascii_alphabetic())
            .filter(|word| !word.is_empty())
            .nth(1)
            .unwrap_or_default();
        if matches!(first, b"str" | b"string" | b"String" | b"Optional" | b"None" | b"null") {
            return 0;
        }
        self.add(
            start..end,
            if groups.get(1).is_some() { Kind::Diagnosis } else { Kind::MedicalRecord },
        );
        end
    }
}
