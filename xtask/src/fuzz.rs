//! `cargo xtask fuzz`.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::system;

const VERSION: &str = "0.13";

/// What a target finds is left in fuzz/artifacts.
pub fn run(shell: &Shell, seconds: u32, mut targets: Vec<String>) -> Result<()> {
    system::require(shell, &[("c++", "build-essential")])?;
    let folder = system::tool(shell, "cargo-fuzz", VERSION, |folder| {
        Ok(cmd!(
            shell,
            "cargo install --quiet --locked --debug --root {folder} cargo-fuzz@^{VERSION}"
        )
        .run()?)
    })?;
    system::prepend_to_path(shell, folder.join("bin"))?;
    if targets.is_empty() {
        targets = cmd!(shell, "cargo fuzz list").read()?.lines().map(String::from).collect();
    }
    let seconds = seconds.to_string();
    for target in targets {
        let corpus = shell.create_dir(format!("fuzz/corpus/{target}"))?;
        // Each line is one input, with the escapes of a JSON string.
        for (number, line) in
            shell.read_file(format!("fuzz/seeds/{target}.jsonl"))?.lines().enumerate()
        {
            let text: String = serde_json::from_str(line)?;
            shell.write_file(
                corpus.join(number.to_string()),
                text.chars().map(|c| c as u8).collect::<Vec<_>>(),
            )?;
        }
        let more = (target == "policy").then_some("policies");
        // The code under test has no `unsafe`, so a sanitizer would only need a nightly compiler.
        cmd!(shell, "cargo fuzz run --sanitizer none --debug-assertions --codegen-units 16 {target} {corpus} {more...} -- -max_total_time={seconds} -timeout=20 -max_len=8192 -verbosity=0 -print_final_stats=1").run()?;
    }
    Ok(())
}
