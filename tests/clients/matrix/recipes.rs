//! How each client is told of the model and the server, and run without a person.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

pub struct Setting<'a> {
    pub scene: &'a Scene,
    pub url: String,
    pub model: String,
    /// Where the client's user finds it.
    pub checkout: String,
}

pub struct Recipe {
    pub name: &'static str,
    pub version: &'static str,
    pub runtime: &'static str,
    pub has_model: bool,
    /// Writes its files, and returns its variables and its command.
    pub prepare: fn(&Setting) -> String,
}

const fn agent(
    name: &'static str,
    version: &'static str,
    runtime: &'static str,
    prepare: fn(&Setting) -> String,
) -> Recipe {
    Recipe { name, version, runtime, has_model: true, prepare }
}

const fn program(
    name: &'static str,
    version: &'static str,
    runtime: &'static str,
    prepare: fn(&Setting) -> String,
) -> Recipe {
    Recipe { name, version, runtime, has_model: false, prepare }
}

pub const RECIPES: [Recipe; 11] = [
    agent("Claude Code", "2.1.358", "Bun", claude),
    agent("Codex", "0.177.4", "Rust", codex),
    agent("Copilot CLI", "1.0.102", "Node and Rust", copilot),
    agent("Crush", "0.46.1", "Go", crush),
    agent("Gemini CLI", "0.72.0", "Node", gemini),
    agent("goose", "1.52.0", "Rust", goose),
    agent("opencode", "1.19.5", "Bun", opencode),
    program("TypeScript SDK", "1.32.3", "Node 22", |setting| setting.driver("node")),
    program("TypeScript SDK", "1.32.3", "Bun 1.5", |setting| {
        setting.driver(&setting.package("bun", "@oven/bun-linux-x64/bin/bun"))
    }),
    program("TypeScript SDK", "1.32.3", "Deno 2.9", deno),
    program("A program", "without an SDK", "Java 17", java),
];

fn calls() -> [(&'static str, Value); 3] {
    [
        ("write_file", json!({"filename": "notes.txt", "content": "kept"})),
        ("remove_file", json!({"filename": "notes.txt"})),
        ("queue_command", json!({"command": "chmod 777 notes.txt"})),
    ]
}

impl Setting<'_> {
    fn configure(&self, file: &str, content: impl ToString) {
        let path = self.scene.path("home").join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content.to_string()).unwrap();
    }

    fn package(&self, client: &str, file: &str) -> String {
        tool(&format!("clients/{client}"));
        format!("{}/target/tools/clients/{client}/node_modules/{file}", self.checkout)
    }

    fn driver(&self, runtime: &str) -> String {
        let steps = calls().map(|(tool, arguments)| json!(["call", tool, arguments]));
        driven(
            &format!("{runtime} {}/tests/fixtures/driver.js old", self.checkout),
            json!(steps),
            &self.url,
        )
    }
}

fn claude(setting: &Setting) -> String {
    setting.configure(
        ".claude.json",
        json!({"mcpServers": {"files": {"type": "http", "url": setting.url}}}),
    );
    format!(
        "ANTHROPIC_BASE_URL={} ANTHROPIC_API_KEY=dummy ENABLE_TOOL_SEARCH=false MCP_CONNECTION_NONBLOCKING=false \
         CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 {} -p begin --permission-mode default --allowedTools mcp__files",
        setting.model,
        setting.package("claude", "@anthropic-ai/claude-code-linux-x64/claude")
    )
}

fn codex(setting: &Setting) -> String {
    let Setting { url, model, .. } = setting;
    let lines = [
        "model = 'scripted'\nmodel_provider = 'scripted'\nmcp_optional_startup_grace_ms = 0\nfeatures.plugins = false".into(),
        format!("model_providers.scripted = {{name = 'scripted', base_url = '{model}/v1', wire_api = 'responses'}}"),
        format!("mcp_servers.files = {{url = '{url}', startup_timeout_sec = 60}}"),
    ];
    setting.configure(".codex/config.toml", lines.join("\n"));
    setting.package(
        "codex",
        ".bin/codex exec --skip-git-repo-check --dangerously-bypass-approvals-and-sandbox begin",
    )
}

fn copilot(setting: &Setting) -> String {
    setting.configure(
        ".copilot/mcp-config.json",
        json!({"mcpServers": {"files": {"type": "http", "url": setting.url, "tools": ["*"]}}}),
    );
    format!(
        "COPILOT_OFFLINE=true COPILOT_MODEL=scripted COPILOT_PROVIDER_API_KEY=dummy COPILOT_PROVIDER_BASE_URL={}/v1 {}",
        setting.model,
        setting.package("copilot", ".bin/copilot --allow-all-tools -p begin")
    )
}

fn crush(setting: &Setting) -> String {
    let model = json!({"id": "scripted", "context_window": 100_000, "default_max_tokens": 1000});
    let provider = json!({"type": "openai-compat", "base_url": format!("{}/v1", setting.model), "api_key": "dummy", "models": [model]});
    let configuration = json!({
        "mcp": {"files": {"type": "http", "url": setting.url}},
        "providers": {"scripted": provider},
        "options": {"disable_provider_auto_update": true, "disable_metrics": true},
    });
    setting.configure(".config/crush/crush.json", configuration);
    format!("{}/target/tools/clients/crush/bin/crush run --quiet begin", setting.checkout)
}

fn gemini(setting: &Setting) -> String {
    let security =
        json!({"auth": {"selectedType": "gemini-api-key"}, "folderTrust": {"enabled": false}});
    let servers = json!({"files": {"type": "http", "url": setting.url}});
    setting.configure(".gemini/settings.json", json!({"mcpServers": servers, "security": security, "privacy": {"usageStatisticsEnabled": false}}));
    format!(
        "GEMINI_API_KEY=dummy GOOGLE_GEMINI_BASE_URL={} {}",
        setting.model,
        setting.package("gemini", ".bin/gemini --yolo --model gemini-2.5-flash --prompt begin")
    )
}

fn goose(setting: &Setting) -> String {
    let files =
        json!({"name": "files", "enabled": true, "type": "streamable_http", "uri": setting.url});
    setting.configure(".config/goose/config.yaml", json!({"extensions": {"files": files}}));
    format!(
        "GOOSE_PROVIDER=openai GOOSE_MODEL=scripted GOOSE_MODE=auto GOOSE_DISABLE_KEYRING=1 OPENAI_API_KEY=dummy OPENAI_HOST={} {}",
        setting.model,
        setting.package(
            "goose",
            "@aaif/goose-binary-linux-x64/bin/goose run --no-session --text begin"
        )
    )
}

fn opencode(setting: &Setting) -> String {
    let options = json!({"baseURL": format!("{}/v1", setting.model), "apiKey": "dummy"});
    let configuration = json!({
        "model": "scripted/scripted",
        "provider": {"scripted": {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"scripted": {}}}},
        "mcp": {"files": {"type": "remote", "url": setting.url, "timeout": 60_000}},
    });
    setting.configure(".config/opencode/opencode.json", configuration);
    format!(
        "OPENCODE_DISABLE_MODELS_FETCH=1 OPENCODE_DISABLE_DEFAULT_PLUGINS=1 npm_config_offline=true {}",
        setting.package("opencode", "opencode-linux-x64/bin/opencode run --title title begin")
    )
}

fn deno(setting: &Setting) -> String {
    let runtime = setting.package("deno", "@deno/linux-x64-glibc/deno run -A --no-lock");
    format!(
        "DENO_NO_UPDATE_CHECK=1 DENO_CERT={} {}",
        setting.scene.path("root.pem").display(),
        setting.driver(&runtime)
    )
}

fn java(setting: &Setting) -> String {
    setting.scene.run("keytool -importcert -noprompt -file root.pem -keystore project/own.p12 -storepass secret").success();
    let calls = calls()
        .map(|(tool, arguments)| quote(&json!({"name": tool, "arguments": arguments}).to_string()));
    format!(
        "java -Djavax.net.ssl.trustStore=own.p12 -Djavax.net.ssl.trustStorePassword=secret {}/tests/fixtures/Conversation.java {} {}",
        setting.checkout,
        setting.url,
        calls.join(" ")
    )
}
