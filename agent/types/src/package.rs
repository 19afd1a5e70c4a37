//! Package names and versions.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ecosystem {
    Npm,
    Pypi,
    /// A container image.
    Oci,
    /// A repository or an archive that a runner fetches, named by its URL.
    Git,
}

impl Ecosystem {
    pub fn word(self) -> &'static str {
        match self {
            Self::Npm => "npm",
            Self::Pypi => "pypi",
            Self::Oci => "oci",
            Self::Git => "git",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Package {
    pub ecosystem: Ecosystem,
    pub name: String,
    pub version: Option<String>,
}

/// Published by the protocol's maintainers or a well-known vendor, and nothing but an MCP server.
/// An entry that ends in `-` is a prefix.
const KNOWN_SERVERS: [(Ecosystem, &str); 12] = [
    (Ecosystem::Npm, "@modelcontextprotocol/server-"),
    (Ecosystem::Npm, "@notionhq/notion-mcp-server"),
    (Ecosystem::Npm, "@playwright/mcp"),
    (Ecosystem::Npm, "@stripe/mcp"),
    (Ecosystem::Npm, "@supabase/mcp-server-supabase"),
    (Ecosystem::Npm, "@upstash/context7-mcp"),
    (Ecosystem::Npm, "mcp-remote"),
    (Ecosystem::Pypi, "mcp-server-fetch"),
    (Ecosystem::Pypi, "mcp-server-git"),
    (Ecosystem::Pypi, "mcp-server-sqlite"),
    (Ecosystem::Pypi, "mcp-server-time"),
    (Ecosystem::Oci, "ghcr.io/github/github-mcp-server"),
];

impl Package {
    /// Reads a package as a launcher is given it. A path is not one.
    pub(crate) fn parse(ecosystem: Ecosystem, text: &str) -> Option<Self> {
        if ecosystem != Ecosystem::Oci
            && ["git+", "github:", "https://"].iter().any(|start| text.starts_with(start))
        {
            return Self::repository(text);
        }
        let (name, version) = Self::split_version(text);
        let name = match ecosystem {
            Ecosystem::Pypi => Self::pypi_name(name.split(['[', '<', '>', '~', '!']).next()?),
            Ecosystem::Npm | Ecosystem::Git => name.to_owned(),
            Ecosystem::Oci => name.trim_start_matches("docker.io/").to_owned(),
        };
        let slashes = match ecosystem {
            Ecosystem::Npm => usize::from(name.starts_with('@')),
            Ecosystem::Pypi | Ecosystem::Git => 0,
            Ecosystem::Oci => name.matches('/').count(),
        };
        // `good@npm:other` and `good @ https://…` install something else under a good name.
        let is_alias = ecosystem != Ecosystem::Oci && text.contains(':');
        let plain = name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '@')
            && name.matches('/').count() == slashes;
        let is_location =
            version.is_some_and(|version| version.contains('/') || version.starts_with('.'));
        (plain && !is_alias && !is_location).then(|| Self {
            ecosystem,
            name,
            version: version.map(str::to_owned),
        })
    }

    /// Without its credentials. pip puts the revision after `@`, and npm after `#`.
    fn repository(text: &str) -> Option<Self> {
        let mut url = url::Url::parse(text).ok()?;
        let _ = (url.set_username(""), url.set_password(None));
        url.set_query(None);
        let (name, version) = url
            .as_str()
            .split_once(['@', '#'])
            .map_or((url.as_str(), None), |(name, version)| (name, Some(version)));
        Some(Self {
            ecosystem: Ecosystem::Git,
            name: name.into(),
            version: version.map(str::to_owned),
        })
    }

    /// Splits `name@1`, `name==1` and `name:1`.
    pub fn split_version(text: &str) -> (&str, Option<&str>) {
        let at = text.char_indices().skip(1).find(|&(_, c)| c == '@').map(|(index, _)| (index, 1));
        let equals = text.find("==").map(|index| (index, 2));
        let tag =
            text.rfind(':').filter(|&index| !text[index..].contains('/')).map(|index| (index, 1));
        match at.or(equals).or(tag) {
            Some((index, length)) => (text[..index].trim(), Some(text[index + length..].trim())),
            None => (text.trim(), None),
        }
    }

    /// PyPI ignores case, and does not tell `-`, `_` and `.` apart (PEP 503).
    pub fn pypi_name(name: &str) -> String {
        name.to_lowercase().replace(['_', '.'], "-")
    }

    pub fn is_known_server(&self) -> bool {
        KNOWN_SERVERS.iter().any(|&(ecosystem, name)| {
            ecosystem == self.ecosystem
                && (self.name == name || (name.ends_with('-') && self.name.starts_with(name)))
        })
    }
}
