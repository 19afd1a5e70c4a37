//! Mail addresses, IP addresses, and passwords in URLs.

use std::net::{Ipv4Addr, Ipv6Addr};

use super::{Kind, Search};

impl Search<'_> {
    fn parse<T: std::str::FromStr>(&self, span: std::ops::Range<usize>) -> Option<T> {
        str::from_utf8(&self.text[span]).ok()?.parse().ok()
    }

    /// Returns the last `@` that it has dealt with.
    pub(super) fn mailbox_or_password(&mut self, at: usize) -> usize {
        let userinfo = self.run_back(at, 512, |byte| byte > b' ' && !b"/@\"".contains(&byte));
        if self.text[..userinfo].ends_with(b"://") {
            let authority =
                &self.text[at..self.run(at, |byte| byte > b' ' && !b"/?#\",".contains(&byte))];
            let at = at + memchr::memrchr(b'@', authority).unwrap_or(0);
            let password = self.text[userinfo..at]
                .iter()
                .position(|&byte| byte == b':')
                .map(|colon| userinfo + colon + 1..at);
            // Not a variable, and not what stands for a password that is hidden already.
            if let Some(password) =
                password.filter(|span| span.len() >= 3 && !b"$<{[*".contains(&self.at(span.start)))
            {
                self.add(password, Kind::ApiKey);
            }
            return at;
        }
        let mut start = at;
        while at - start < 256 {
            start -= match self.text[..start] {
                [.., byte] if byte.is_ascii_alphanumeric() || b"._%+-".contains(&byte) => 1,
                [.., letter, b'\'']
                    if letter.is_ascii_alphabetic()
                        && start < at
                        && !self.before(start, 3).is_ascii_alphabetic()
                        && b"oOdD".contains(&letter) =>
                {
                    1
                }
                // A Latin letter with an accent.
                [.., 0xc3..=0xc5, _] => 2,
                _ => break,
            };
        }
        let in_domain = |byte: u8| byte.is_ascii_alphanumeric() || b".-".contains(&byte);
        let mut end = self.run(at + 1, in_domain);
        while matches!(self.at(end), 0xc3..=0xc5) {
            end = self.run(end + 2, in_domain);
        }
        let end = self.run_back(end, end - at - 1, |byte| b".-".contains(&byte));
        let (local, domain) = (&self.text[start..at], &self.text[at + 1..end]);
        let top = domain.rsplit(|&byte| byte == b'.').next().unwrap_or_default();
        // `git@host:repository`, `icon@2x.png` and `package@1.2.3` are none.
        let is_a_file = ["png", "jpg", "jpeg", "svg", "webp", "gif", "service"]
            .iter()
            .any(|ending| top.eq_ignore_ascii_case(ending.as_bytes()));
        let has_top = top.len() >= 2
            && top.len() + 1 < domain.len()
            && top[..2].iter().all(u8::is_ascii_alphabetic);
        let is_a_version = domain.first().is_some_and(u8::is_ascii_digit)
            && domain.get(1..3).is_some_and(|rest| rest[0] == b'.' && rest[1].is_ascii_digit());
        if !local.is_empty()
            && local != b"git"
            && has_top
            && !is_a_file
            && !is_a_version
            && !matches!(self.text[end..], [b':', b'/' | b'~', ..])
        {
            self.add(start..end, Kind::Email);
        }
        at
    }

    pub(super) fn ipv4(&mut self, start: usize) {
        const LONGEST: usize = 16;
        let length = self.text[start..]
            .iter()
            .take(LONGEST)
            .take_while(|byte| byte.is_ascii_digit() || **byte == b'.')
            .count();
        let span =
            start..start + length - usize::from(length > 0 && self.at(start + length - 1) == b'.');
        let Some(address) =
            (span.len() >= 7).then(|| self.parse::<Ipv4Addr>(span.clone())).flatten()
        else {
            return;
        };
        // `Chrome/120.0.0.0`, `name==1.2.3.4` and `lib-1.2.3.4` are versions. A range of addresses has a hyphen too.
        let (joint, beyond) = (self.before(start, 1), self.before(start, 2));
        let is_a_version = (matches!(joint, b'/' | b'-' | b'_') && beyond.is_ascii_alphabetic())
            || (joint, beyond) == (b'=', b'=')
            || joint == b'.' && beyond.is_ascii_digit();
        let context = self.context(start);
        let is_likely = context.kinds.has(Kind::IpAddress) || (span.len() > 8 && !is_a_version);
        if is_likely
            && !context.is_serial
            && !self.at(span.end).is_ascii_alphanumeric()
            && !matches!(address.octets()[0], 0 | 127 | 255)
        {
            self.add(span, Kind::IpAddress);
        }
    }

    /// Returns where the next may start.
    pub(super) fn ipv6(&mut self, colon: usize) -> usize {
        // Those in use start with a group of four, which `a::b` in a program does not.
        if !matches!(self.before(colon, 4), b'2' | b'3' | b'f' | b'F')
            || !self.before(colon, 1).is_ascii_hexdigit()
        {
            return colon;
        }
        let inside = |byte: u8| byte.is_ascii_hexdigit() || byte == b':';
        let span =
            self.run_back(colon, 4, |byte| byte.is_ascii_hexdigit())..self.run(colon, inside);
        let is_whole = !self.before(span.start, 1).is_ascii_alphanumeric()
            && !self.at(span.end).is_ascii_alphanumeric();
        if is_whole
            && (9..=39).contains(&span.len())
            && self.parse::<Ipv6Addr>(span.clone()).is_some()
        {
            self.add(span.clone(), Kind::IpAddress);
        }
        span.end
    }
}
