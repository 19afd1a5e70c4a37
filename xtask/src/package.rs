//! `cargo xtask package`. Each folder under dist/ is a package: its files, and its hooks.

use std::{
    env::consts::ARCH,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::system;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

const PACKAGES: [(&str, &str); 2] = [
    ("mcpward", "Finds the MCP servers on a host, and applies policy to them"),
    ("mcpward-fleet", "The fleet server and console of mcpward"),
];

/// What the hooks call. An image that is being built has no running systemd.
const MANAGE: &str = r#"manage() {
    if [ -d /run/systemd/system ]; then systemctl daemon-reload && systemctl "$@" || true; fi
}"#;

struct Package<'a> {
    name: &'a str,
    summary: &'a str,
    /// Stands for `/`.
    root: PathBuf,
    hooks: String,
}

/// Returns the folder that has them. A debug build is quick, and is packed quickly.
pub fn run(shell: &Shell, is_debug: bool) -> Result<PathBuf> {
    system::require(shell, &[system::COMPILER, ("dpkg-deb", "dpkg"), ("rpmbuild", "rpm")])?;
    // With the tests, the dependencies have the features that `cargo test` has built them with.
    let (profile, flag) = if is_debug { ("debug", "--tests") } else { ("release", "--release") };
    cmd!(shell, "cargo build --locked --bins {flag}").run()?;
    let out = shell.current_dir().join(if is_debug { "target/dist-debug" } else { "target/dist" });
    shell.remove_path(&out)?;
    shell.create_dir(&out)?;
    let scratch = shell.create_temp_dir()?;
    let all = format!("mcpward-{VERSION}");
    let together = shell.create_dir(scratch.path().join(&all))?;
    let level = if is_debug { 1 } else { 9 };
    for (name, summary) in PACKAGES {
        let hooks = format!("{MANAGE}\n\n{}", shell.read_file(format!("dist/{name}/hooks.sh"))?);
        let package = Package { name, summary, root: scratch.path().join(name), hooks };
        package.stage(shell, profile)?;
        let root = &package.root;
        cmd!(shell, "cp -a {root}/. {together}").run()?;
        package.rpm(shell, &out, level)?;
        package.deb(shell, &out, level)?;
    }
    let (scratch, gzip) = (scratch.path(), format!("gzip -n -{level}"));
    cmd!(shell, "tar -c --owner 0 --group 0 --sort name -I {gzip} -f {out}/{all}-{ARCH}.tar.gz -C {scratch} {all}").run()?;
    println!("The packages are in {}", out.display());
    Ok(out)
}

impl Package<'_> {
    fn stage(&self, shell: &Shell, profile: &str) -> Result<()> {
        let Self { name, root, .. } = self;
        cmd!(shell, "cp -r dist/{name}/root {root}").run()?;
        cmd!(shell, "install -D --strip target/{profile}/{name} {root}/usr/bin/{name}").run()?;
        cmd!(shell, "{root}/usr/bin/{name} manuals {root}/usr/share").run()?;
        if *name == "mcpward" {
            // The page of `mcpward fleet` only lists `leave`, and has the name of the server's.
            shell.remove_path(root.join("usr/share/man/man1/mcpward-fleet.1"))?;
        }
        cmd!(shell, "gzip -9 -n -r {root}/usr/share/man").run()?;
        let manual = shell.create_dir(root.join("usr/share/doc").join(name))?;
        cmd!(shell, "cp LICENSE-APACHE LICENSE-MIT CHANGELOG.md {manual}").run()?;
        if *name == "mcpward" {
            cmd!(shell, "cp -r README.md docs policies dist/alerts.yaml {manual}").run()?;
        }
        cmd!(shell, "chmod -R u=rwX,go=rX {root}").run()?;
        // It may come to hold credentials.
        Ok(cmd!(shell, "chmod 600 {root}/etc/default/{name}").run()?)
    }

    fn files(&self, shell: &Shell, folder: &str) -> Result<Vec<String>> {
        let _root = shell.push_dir(&self.root);
        Ok(cmd!(shell, "find {folder} -type f -printf '/%p\\n'")
            .read()?
            .lines()
            .map(String::from)
            .collect())
    }

    fn deb(&self, shell: &Shell, out: &Path, level: u8) -> Result<()> {
        let Self { name, summary, root, hooks } = self;
        let architecture = cmd!(shell, "dpkg --print-architecture").read()?;
        let libc = cmd!(shell, "getconf GNU_LIBC_VERSION").read()?;
        let libc = libc.strip_prefix("glibc ").context("the C library is not glibc")?;
        let write =
            |file: &str, text: String| shell.write_file(root.join("DEBIAN").join(file), text);
        write(
            "control",
            format!(
                "Package: {name}\nVersion: {VERSION}-1\nArchitecture: {architecture}\nMaintainer: The mcpward project\n\
             Section: admin\nPriority: optional\nDepends: libc6 (>= {libc}), libgcc-s1, ca-certificates, passwd\nDescription: {summary}\n"
            ),
        )?;
        write("conffiles", self.files(shell, "etc")?.join("\n") + "\n")?;
        // After `remove`, dpkg calls a new install an upgrade, as it still has the settings.
        let mark = format!("/var/lib/{name}.removed");
        let scripts = [
            (
                "postinst",
                format!(
                    r#"if [ -z "$2" ] || [ -e {mark} ]; then rm -f {mark}; installed; else upgraded; fi"#
                ),
            ),
            ("prerm", format!(r#"if [ "$1" = remove ]; then removing; touch {mark}; fi"#)),
            (
                "postrm",
                format!(
                    r#"if [ "$1" = purge ]; then rm -f {mark}; purged; fi; manage daemon-reload"#
                ),
            ),
        ];
        for (script, call) in scripts {
            write(script, format!("#!/bin/sh\nset -e\n\n{hooks}\n{call}\n"))?;
            cmd!(shell, "chmod 755 {root}/DEBIAN {root}/DEBIAN/{script}").quiet().run()?;
        }
        let level = level.to_string();
        Ok(cmd!(shell, "dpkg-deb --root-owner-group -Zgzip -z{level} --build {root} {out}")
            .run()?)
    }

    fn rpm(&self, shell: &Shell, out: &Path, level: u8) -> Result<()> {
        let Self { name, summary, root, hooks } = self;
        let settings =
            self.files(shell, "etc")?.into_iter().map(|file| format!("%config(noreplace) {file}"));
        let programs = self
            .files(shell, "usr")?
            .into_iter()
            .filter(|file| !file.starts_with("/usr/share/doc"));
        let own_folder = root.join("etc").join(name).exists().then(|| format!("%dir /etc/{name}"));
        let files = settings.chain(programs).chain(own_folder).collect::<Vec<_>>().join("\n");
        let (work, root, out) = (shell.create_temp_dir()?, root.display(), out.display());
        let work = work.path();
        let spec = format!(
            r#"%global _rpmdir {out}
%global _build_name_fmt %%{{NAME}}-%%{{VERSION}}-%%{{RELEASE}}.%%{{ARCH}}.rpm
%global _binary_payload w{level}.gzdio
%global _build_id_links none
%global __os_install_post %{{nil}}
Name: {name}
Version: {VERSION}
Release: 1
Summary: {summary}
License: MIT OR Apache-2.0
Requires: ca-certificates
%description
{summary}.
%install
cp -a {root}/. %{{buildroot}}
%post
{hooks}
if [ "$1" = 1 ]; then installed; else upgraded; fi
%preun
{hooks}
if [ "$1" = 0 ]; then removing; fi
%postun
{MANAGE}
manage daemon-reload
%files
%doc /usr/share/doc/{name}
{files}
"#
        );
        shell.write_file(work.join("spec"), spec)?;
        let [top, database] =
            ["_topdir", "_dbpath"].map(|macro_name| format!("{macro_name} {}", work.display()));
        Ok(cmd!(shell, "rpmbuild --quiet -bb --define {top} --define {database} {work}/spec")
            .run()?)
    }
}
