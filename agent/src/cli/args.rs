//! The command line. The doc comments here are its `--help`.

use std::{ffi::OsString, path::PathBuf};

use clap::{Args, Parser, Subcommand};

use crate::state::State;

/// Finds the MCP servers on this host, blocks the unsanctioned ones, and applies policy to every
/// message of the rest. No client or server needs a change.
#[derive(Parser)]
#[command(version, arg_required_else_help = true, max_term_width = 100)]
#[command(after_help = "\
Start with:
  mcpward policy validate policy.yaml
  sudo mcpward exec --policy policy.yaml -- python client.py

Events also go to an OTLP collector when OTEL_EXPORTER_OTLP_ENDPOINT is set.
MCPWARD_LOG=debug shows what the agent does.")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Protect the whole host, or one cgroup, until stopped (needs root)
    #[command(
        after_help = "Example:\n  sudo mcpward run --policy /etc/mcpward/policy.yaml --observe"
    )]
    Run {
        #[command(flatten)]
        agent: Agent,
        /// Touch only the processes in this cgroup v2 folder and below it
        #[arg(long, value_name = "DIR")]
        cgroup: Option<PathBuf>,
    },
    /// Run one command under the agent, and touch nothing else (needs root)
    ///
    /// The command gets a cgroup of its own. Stdin, stdout and the exit status are the command's.
    /// Processes that outlive it are ended.
    #[command(
        after_help = "Example:\n  sudo mcpward exec --policy policies/fileserver.json -- python client.py"
    )]
    Exec {
        #[command(flatten)]
        agent: Agent,
        /// Run the command as this user, by name or number [default: whoever ran sudo]
        #[arg(long, value_name = "USER")]
        user: Option<String>,
        /// The command and its arguments
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Wrap one stdio server and judge its messages (needs no privilege)
    ///
    /// Put this in the client's configuration in place of the server's own command.
    #[command(
        after_help = "Example:\n  mcpward proxy policies/fileserver.json -- python server.py"
    )]
    #[command(group = clap::ArgGroup::new("server").required(true))]
    Proxy {
        /// A policy file (JSON or YAML), or a folder of them
        policy: PathBuf,
        #[command(flatten)]
        caller: Caller,
        #[command(flatten)]
        common: Common,
        /// The server's command as one string, split into words as a shell would
        #[arg(long, value_name = "COMMAND", group = "server")]
        server_command: Option<String>,
        /// The server's command and its arguments
        #[arg(last = true, group = "server")]
        command: Vec<OsString>,
    },
    /// Stand in front of one HTTP server and judge its messages (needs no privilege)
    ///
    /// Paths go to the upstream unchanged, except that / and /mcp lead to the path in --upstream.
    #[command(
        after_help = "Example:\n  mcpward gateway policies/fileserver.json --listen 127.0.0.1:8080 --upstream http://127.0.0.1:8001/mcp"
    )]
    Gateway {
        /// A policy file (JSON or YAML), or a folder of them
        policy: PathBuf,
        #[command(flatten)]
        gateway: GatewayFlags,
        #[command(flatten)]
        common: Common,
    },
    /// Manage the certificate authority that lets the agent read HTTPS
    Ca {
        #[command(subcommand)]
        command: CaCommand,
        /// The agent's state folder [default: /var/lib/mcpward for root]
        #[arg(long, value_name = "DIR", global = true)]
        state_dir: Option<PathBuf>,
        /// Change the system image in this folder, and leave the rebuild of its store to you
        #[arg(long, value_name = "DIR", global = true, default_value = "/")]
        root: PathBuf,
    },
    /// Judge one JSON-RPC request against a policy
    ///
    /// Prints the request as it would be forwarded and exits 0, or prints the error that the client
    /// would get and exits 1. Events are written only if --events is given.
    #[command(after_help = "Example:\n  mcpward check policies/fileserver.json request.json")]
    Check {
        /// A policy file (JSON or YAML), or a folder of them
        policy: PathBuf,
        /// A file with the request, or - for stdin
        request: PathBuf,
        /// The name that the server declares [default: none, so every server's deny lists apply]
        #[arg(long, value_name = "NAME")]
        server: Option<String>,
        #[command(flatten)]
        caller: Caller,
        #[command(flatten)]
        common: Common,
    },
    /// Help with writing a policy
    #[command(subcommand)]
    Policy(PolicyCommand),
    #[command(hide = true)]
    Worker,
    #[command(hide = true)]
    Watchdog { held: u32, settings: u32, cgroup: Option<PathBuf> },
}

#[derive(Subcommand)]
pub enum PolicyCommand {
    /// Check a policy, and say in words what it will do
    Validate {
        /// A policy file (JSON or YAML), or a folder of them
        policy: PathBuf,
        /// Show what it would do under --observe
        #[arg(long)]
        observe: bool,
    },
    /// Print the JSON Schema of a policy file, for editors
    Schema,
}

#[derive(Subcommand)]
pub enum CaCommand {
    /// Print the certificate, making the authority if there is none
    Show {
        /// Print its digest and whether it is installed too, as JSON
        #[arg(long)]
        json: bool,
    },
    /// Have the system, Node, Python and Java trust it (needs root)
    Install,
    /// Undo `install`
    Uninstall,
    /// Replace it, in the system's trust store too if it is installed
    Rotate,
}

#[derive(Args)]
pub struct GatewayFlags {
    /// The address and port to listen on, such as 127.0.0.1:8080
    #[arg(long, value_name = "ADDR")]
    pub listen: String,
    /// The MCP server's URL
    #[arg(long, value_name = "URL")]
    pub upstream: String,
    /// Serve HTTPS with this certificate chain, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The key for --tls-cert, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Send an upstream on an address its own Host header, as a named upstream always gets
    #[arg(long)]
    pub rewrite_host: bool,
}

#[derive(Args)]
pub struct Agent {
    /// A policy file (JSON or YAML), or a folder of them. Changes apply within a second. Without
    /// one, the agent only observes
    #[arg(long)]
    pub policy: Option<PathBuf>,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Common {
    /// Report violations and block nothing, whatever the policy says
    #[arg(long)]
    pub observe: bool,
    /// Append events to this file as JSON Lines; - is stdout [default: events.jsonl in the state
    /// folder]
    #[arg(long, value_name = "FILE")]
    pub events: Option<PathBuf>,
    /// The folder for all that the agent stores [default: /var/lib/mcpward for root, otherwise
    /// ~/.local/state/mcpward]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

impl Common {
    pub fn state(&self) -> State {
        State::new(self.state_dir.clone(), self.events.clone())
    }
}

#[derive(Args)]
pub struct Caller {
    /// Label events with this connector
    #[arg(long, value_name = "NAME")]
    connector: Option<String>,
    /// Label events with this agent
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Label events with this role
    #[arg(long, value_name = "NAME")]
    role: Option<String>,
}

impl Caller {
    pub fn labels(self) -> Vec<(&'static str, String)> {
        let named = [("connector", self.connector), ("agent", self.agent), ("role", self.role)];
        named.into_iter().filter_map(|(attribute, value)| Some((attribute, value?))).collect()
    }
}
