//! URLs and hosts, such that no other spelling of one dodges a policy entry.

use std::{fmt, net::IpAddr};

use url::{Host, Url};

/// Loopback in all its spellings, and the unspecified address, which Linux sends there.
const LOCAL: &str = "localhost";

/// A URL without its credentials and query.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Location {
    pub tls: bool,
    /// A lower-case name without a trailing dot, or an address without brackets.
    pub host: String,
    pub port: u16,
    pub path: String,
}

fn default_port(tls: bool) -> u16 {
    if tls { 443 } else { 80 }
}

fn host_text(text: &str) -> Option<String> {
    let address = |ip: IpAddr| match ip.to_canonical() {
        ip if ip.is_unspecified() => "127.0.0.1".into(),
        ip => ip.to_string(),
    };
    if let Ok(ip) = text.parse() {
        return Some(address(ip));
    }
    Some(match Host::parse(text.trim_end_matches('.')).ok()? {
        Host::Domain(name) => name,
        Host::Ipv4(ip) => address(ip.into()),
        Host::Ipv6(ip) => address(ip.into()),
    })
}

fn host_key(host: &str) -> &str {
    let may_be_loopback = host.starts_with("127.") || host == "::1";
    if may_be_loopback && host.parse::<IpAddr>().is_ok() { LOCAL } else { host }
}

/// The path as the most lenient server reads it.
fn path_key(path: &str) -> String {
    let decoded = percent_encoding::percent_decode_str(path).decode_utf8_lossy().to_lowercase();
    let mut segments = Vec::new();
    // Java's servers drop `;parameters` from each segment.
    for segment in decoded.split(['/', '\\']).filter_map(|segment| segment.split(';').next()) {
        match segment {
            "" | "." => {}
            ".." => drop(segments.pop()),
            _ => segments.push(segment),
        }
    }
    segments.join("/")
}

impl Location {
    pub fn new(tls: bool, host: &str, port: Option<u16>, path: &str) -> Option<Self> {
        Some(Self {
            tls,
            host: host_text(host)?,
            port: port.unwrap_or(default_port(tls)),
            path: path.to_owned(),
        })
    }

    pub fn parse(text: &str) -> Result<Self, String> {
        let url =
            Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let location = url.and_then(|url| {
            Self::new(url.scheme() == "https", url.host_str()?, url.port(), url.path())
        });
        location.ok_or_else(|| "this is not a URL that starts with http:// or https://".into())
    }

    /// Whether the host stands for an address by itself, with no name service involved.
    pub fn is_literal(&self) -> bool {
        self.host == LOCAL || self.host.parse::<IpAddr>().is_ok()
    }

    pub fn has_host(&self, other: &str) -> bool {
        host_key(&self.host) == host_key(other)
    }

    /// Equal for all spellings of one URL.
    pub fn key(&self) -> String {
        format!("{} {} {} {}", self.tls, host_key(&self.host), self.port, path_key(&self.path))
    }

    /// The host, and the port unless it is the default.
    pub fn authority(&self) -> String {
        let host =
            if self.host.contains(':') { format!("[{}]", self.host) } else { self.host.clone() };
        if self.port == default_port(self.tls) { host } else { format!("{host}:{}", self.port) }
    }

    /// Where a link in a response from here leads, with its query.
    pub fn follow(&self, link: &str) -> Option<(Self, String)> {
        let url = Url::parse(&self.to_string()).ok()?.join(link).ok()?;
        Some((Self::parse(url.as_str()).ok()?, url.query().unwrap_or_default().to_owned()))
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(
            formatter,
            "{}://{}{}",
            if self.tls { "https" } else { "http" },
            self.authority(),
            self.path
        )
    }
}

/// A host, `*.` and a domain, or `*`. Without a port it stands for every port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPattern {
    host: String,
    port: Option<u16>,
}

impl HostPattern {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.contains("://") {
            return Ok(UrlPattern::parse(text)?.host());
        }
        let with_port = text
            .rsplit_once(':')
            .filter(|_| text.parse::<IpAddr>().is_err() && !text.ends_with(']'));
        let (host, port) =
            with_port.map_or((text, None), |(host, port)| (host, Some(port.parse())));
        match (host_text(host), port.transpose()) {
            (Some(host), Ok(port)) => Self::new(&host, port),
            _ => Err("this is not a host, such as mcp.example.com, *.example.com or 10.0.0.5:8443"
                .into()),
        }
    }

    fn new(host: &str, port: Option<u16>) -> Result<Self, String> {
        if host != "*" && host.strip_prefix("*.").unwrap_or(host).contains('*') {
            return Err("a `*` in a host must be its first label, as in *.example.com".into());
        }
        Ok(Self { host: host_key(host).to_owned(), port })
    }

    /// For `*.example.com`, `example.com`.
    pub(crate) fn apex(&self) -> Option<Self> {
        Some(Self { host: self.host.strip_prefix("*.")?.into(), port: self.port })
    }

    pub(crate) fn is_wild(&self) -> bool {
        self.host.starts_with('*')
    }

    fn has_host(&self, host: &str) -> bool {
        self.host
            .strip_prefix('*')
            .map_or(self.host == host_key(host), |suffix| host.ends_with(suffix))
    }

    pub fn matches(&self, url: &Location) -> bool {
        self.has_host(&url.host) && self.port.is_none_or(|port| port == url.port)
    }

    /// The names and addresses that a connection to it may carry.
    pub fn spellings(&self) -> Vec<&str> {
        if self.host == LOCAL {
            vec![LOCAL, "127.0.0.1", "::1", "0.0.0.0"]
        } else {
            vec![&self.host]
        }
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.host)?;
        self.port.map_or(Ok(()), |port| write!(formatter, ":{port}"))
    }
}

/// A URL in a policy. Without a path it stands for every path, and a final `*` for any ending.
#[derive(Clone, Debug)]
pub(crate) struct UrlPattern {
    url: Location,
    host: HostPattern,
    path: String,
}

impl UrlPattern {
    pub fn parse(text: &str) -> Result<Self, String> {
        let url = Location::parse(text)?;
        let path = path_key(&url.path);
        if path.trim_end_matches('*').contains('*') {
            return Err("a `*` in a URL's path must be its last character".into());
        }
        Ok(Self { host: HostPattern::new(&url.host, Some(url.port))?, path, url })
    }

    pub fn without_path(self) -> Self {
        Self { url: Location { path: String::new(), ..self.url }, path: String::new(), ..self }
    }

    pub fn host(&self) -> HostPattern {
        self.host.clone()
    }

    /// The host at which a denial of it is looked for in TLS.
    pub fn denied_host(&self) -> Option<HostPattern> {
        let port = if self.has_default_port() { 443 } else { self.url.port };
        (self.url.tls || port == 443).then(|| HostPattern { port: Some(port), ..self.host() })
    }

    pub fn tls_host(&self) -> Option<HostPattern> {
        self.url.tls.then(|| self.host())
    }

    fn has_default_port(&self) -> bool {
        self.url.port == default_port(self.url.tls)
    }

    fn has_path(&self, path: &str) -> bool {
        let starts = |start| path_key(path).starts_with(start);
        self.path.is_empty()
            || self.path.strip_suffix('*').map_or_else(|| self.path == path_key(path), starts)
    }

    /// For an entry that allows. Not every server resolves `..`, so that never leads to one.
    pub fn admits(&self, url: &Location) -> bool {
        let is_plain = self.path.is_empty()
            || !(url.path.contains("..") || url.path.to_lowercase().contains("%2e"));
        self.url.tls == url.tls && self.host.matches(url) && is_plain && self.has_path(&url.path)
    }

    /// For an entry that denies, which the other scheme does not escape.
    pub fn covers(&self, url: &Location) -> bool {
        let port = self.url.port == url.port
            || (self.has_default_port() && url.port == default_port(url.tls));
        port && self.host.has_host(&url.host) && self.has_path(&url.path)
    }
}

impl fmt::Display for UrlPattern {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.url.fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_unspecified_address_is_loopback_in_its_ipv6_form_too() {
        assert!(Location::parse("http://[::ffff:0.0.0.0]:8000/").unwrap().has_host("localhost"));
    }

    fn both(entry: &str, url: &str) -> (bool, bool) {
        let (entry, url) = (UrlPattern::parse(entry).unwrap(), Location::parse(url).unwrap());
        (entry.admits(&url), entry.covers(&url))
    }

    #[test]
    fn spellings_of_one_url_are_one() {
        for (entry, url) in [
            (" HTTPS://u:p@Ex.test.:443/Mcp/?a=1#b ", "https://ex.test/mcp"),
            ("https://ex.test/mcp", "https://EX.test.:443//%6dcp/;x"),
            ("https://ex.test", "https://ex.test/any/path"),
            ("https://*.ex.test/v1/*", "https://a.b.ex.test/v1/mcp"),
            ("https://bücher.test", "https://xn--bcher-kva.test"),
            ("http://0.0.0.0:8001/mcp", "http://localhost:8001/mcp"),
            ("http://[::1]:8001/mcp", "http://0x7f.1:8001/mcp"),
            ("http://10.0.0.1", "http://[::ffff:10.0.0.1]"),
        ] {
            assert_eq!(both(entry, url), (true, true), "{entry} {url}");
        }
    }

    #[test]
    fn neighbours_are_not() {
        for url in [
            "https://ex.test/mcp2",
            "https://ex.test:8443/mcp",
            "https://notex.test/mcp",
            "https://ex.test.evil.test/mcp",
        ] {
            assert_eq!(both("https://ex.test/mcp", url), (false, false), "{url}");
        }
        assert_eq!(both("https://*.ex.test", "https://evilex.test"), (false, false));
        assert_eq!(both("http://localhost", "http://127.evil.test"), (false, false));
    }

    #[test]
    fn what_is_doubtful_is_denied_and_not_admitted() {
        assert_eq!(both("https://ex.test/mcp", "http://ex.test/mcp"), (false, true));
        let dotted = Location::new(true, "ex.test", None, "/other/../mcp").unwrap();
        let entry = UrlPattern::parse("https://ex.test/mcp").unwrap();
        assert!(entry.covers(&dotted) && !entry.admits(&dotted));
    }

    #[test]
    fn hosts_take_ports_and_wildcards() {
        let url = Location::parse("https://[::1]:8443").unwrap();
        for (entry, matches) in [
            ("LocalHost.", true),
            ("::1", true),
            ("[::1]:8443", true),
            ("*", true),
            ("localhost:443", false),
        ] {
            assert_eq!(HostPattern::parse(entry).unwrap().matches(&url), matches, "{entry}");
        }
        assert!(
            ["a*.test", "a.test:x", "a b", "a.test/mcp"]
                .iter()
                .all(|entry| HostPattern::parse(entry).is_err())
        );
    }
}
