//! What the supervisor asks of the examiner, which parses a user's files so that root need not.
//!
//! Each job runs in a process of its own, as the [`Subject`]'s user and inside its root.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use mcpward_types::program::{Entry, Runtime};
use serde::{Deserialize, Serialize};

use crate::process::files::{Rights, Version};

/// The examiner ends a job that takes longer.
pub const TIME_LIMIT: Duration = Duration::from_secs(5);
/// Each name of a file of certificates that the agent makes begins with this.
pub const BUNDLE_PREFIX: &str = "mcpward-";

/// The variables that each name a file of trusted certificates.
pub const TRUST_VARIABLES: [&str; 9] = [
    "SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "DENO_CERT",
    "CURL_CA_BUNDLE",
    "CODEX_CA_CERTIFICATE",
    "AWS_CA_BUNDLE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HTTPLIB2_CA_CERTS",
];
/// The other variables that decide what a program trusts.
pub const TRUST_SWITCHES: [&str; 7] = [
    "SSL_CERT_DIR",
    "NODE_OPTIONS",
    "NODE_USE_SYSTEM_CA",
    "DENO_TLS_CA_STORE",
    "JAVA_TOOL_OPTIONS",
    "JDK_JAVA_OPTIONS",
    "_JAVA_OPTIONS",
];
/// The variables that decide where an interpreter finds its code.
pub const SEARCH_PATHS: [&str; 2] = ["PYTHONPATH", "CLASSPATH"];

/// A process, as it was started.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Subject {
    pub rights: Rights,
    /// Its working folder and its executable, inside its root.
    pub folder: PathBuf,
    pub executable: PathBuf,
    /// The path that was given to `execve`. For Python that shows the virtual environment.
    pub command: PathBuf,
    /// Without the first.
    pub args: Vec<String>,
    pub variables: Vec<(String, String)>,
}

impl Subject {
    /// An empty variable counts as unset.
    pub fn variable(&self, name: &str) -> Option<&str> {
        let found = self.variables.iter().find(|(known, _)| known == name);
        found.map(|(_, value)| value.as_str()).filter(|value| !value.is_empty())
    }

    pub fn set_variable(&mut self, name: &str, value: &str) {
        self.variables.retain(|(known, _)| known != name);
        self.variables.push((name.into(), value.into()));
    }
}

/// It comes with the subject's root, and then the files that it names.
#[derive(Debug, Serialize, Deserialize)]
pub enum Job {
    /// With the executable, unless root cannot open it. Gives a [`Found`] `Program`.
    Executable,
    /// Gives a [`Found`] `Program`.
    Script(Runtime, Entry),
    /// With modules that the process has loaded. Gives whether one has MCP's method names.
    Modules,
    /// Gives [`Found`] [`Bundles`]. `None` stands for whatever the command of `exec` goes on to run.
    Trust { runtime: Option<Runtime>, authority: String, with_java: bool },
    /// Writes the attached bytes under this name, where the subject can read them. Gives the path.
    Place(String),
    /// Gives the `Location` of each remote MCP server that the subject is told of.
    Servers,
    /// With a library. Gives the offset and the cookie of each of OpenSSL's functions in it.
    Symbols,
}

/// A result, which holds for as long as the files that it came from stay as they are.
#[derive(Debug, Serialize, Deserialize)]
pub struct Found<T> {
    pub value: T,
    pub files: Vec<Stamp>,
}

/// A path, and what was there.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub path: PathBuf,
    pub version: Option<Version>,
}

impl Stamp {
    pub fn new(path: &Path, status: Option<&fs::Metadata>) -> Self {
        let version = |status: &fs::Metadata| {
            (status.dev(), status.ino(), status.len(), status.ctime(), status.ctime_nsec())
        };
        Self { path: path.to_owned(), version: status.map(version) }
    }

    /// Whether it is one of the agent's own files, which never change.
    pub fn is_bundle(&self) -> bool {
        is_bundle(&self.path)
    }
}

pub fn is_bundle(path: &Path) -> bool {
    path.file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(BUNDLE_PREFIX.as_bytes()))
}

/// What a program needs to trust the CA on top of what it trusts already.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Bundles {
    /// What it trusts by itself, in PEM. Its servers are verified against this.
    pub roots: String,
    /// For some of [`TRUST_VARIABLES`], a new file in PEM.
    pub variables: Vec<(String, String)>,
    /// A new trust store for Java, in hexadecimal.
    pub java: Option<String>,
}

/// The password of every trust store that the agent makes. It is the JDK's own, and guards no secret.
pub const JAVA_PASSWORD: &str = "changeit";
pub const JAVA_PROPERTY: &str = "-Djavax.net.ssl.trustStore";

/// Returns the options that make Java use this store.
pub fn java_options(store: &str) -> [String; 3] {
    [format!("={store}"), "Type=JKS".into(), format!("Password={JAVA_PASSWORD}")]
        .map(|rest| format!("{JAVA_PROPERTY}{rest}"))
}
