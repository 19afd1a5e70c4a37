//! Reads the command lines of package runners and interpreters.

use crate::{Ecosystem, Launch, Package, base_name};

/// Programs that fetch a package and run it.
pub const RUNNERS: [&str; 13] = [
    "npx", "npm", "pnpx", "pnpm", "yarn", "bunx", "bun", "deno", "uvx", "uv", "pipx", "docker",
    "podman",
];

const INTERPRETERS: [&str; 11] =
    ["python", "node", "nodejs", "bun", "deno", "sh", "bash", "dash", "ruby", "perl", "php"];
const WRAPPERS: [&str; 9] =
    ["env", "sudo", "su", "ssh", "java", "dotnet", "go", "cargo", "timeout"];

/// Programs that store their input or pass it on, and do not act on it as requests.
const TEXT_FILTERS: &str = "base64 bzip2 cat cmp column comm cpio cut dd diff fold git grep gzip head \
                            hexdump jq less md5sum more nl od openssl paste patch pv rev rg sed \
                            sha1sum sha256sum sha512sum sort split tac tail tar tee tr uniq wc \
                            xargs xxd xz zip zstd";

/// How one runner's options are written.
struct Syntax {
    ecosystem: Ecosystem,
    /// Options that name the package, when the first operand is only a command within it.
    package: &'static [&'static str],
    /// Options that give a command to run in place of the package's own.
    command: &'static [&'static str],
    /// Other options that take a value.
    valued: &'static str,
}

const NPM: Syntax = Syntax {
    ecosystem: Ecosystem::Npm,
    package: &["-p", "--package"],
    command: &["-c", "--call", "--shell-mode"],
    valued: "-c --call --registry --cache --prefix --userconfig --loglevel --node-options -w --workspace",
};
const PYPI: Syntax = Syntax {
    ecosystem: Ecosystem::Pypi,
    package: &["--from", "--spec"],
    command: &[],
    valued: "-p --python -w --with --with-editable --with-requirements --index --default-index -i --index-url \
             --extra-index-url -f --find-links --directory --project --cache-dir --config-file --env-file -c \
             --constraints --overrides --prerelease --exclude-newer --refresh-package --pip-args --color \
             --index-strategy --keyring-provider --resolution --link-mode --allow-insecure-host --python-preference \
             --python-platform -P --upgrade-package --reinstall-package -C --config-setting -b --build-constraints \
             --extra --group --package",
};
const OCI: Syntax =
    Syntax { ecosystem: Ecosystem::Oci, package: &[], command: &["--entrypoint"], valued: "" };
/// Nearly every option of docker and podman takes a value. These do not.
const OCI_SWITCHES: &str = "--rm --init --interactive --tty --privileged --read-only --detach --no-healthcheck \
                            --oom-kill-disable --publish-all --quiet --sig-proxy --disable-content-trust \
                            --use-api-socket --replace --rmi --no-hosts --env-host --http-proxy --passwd --tls-verify \
                            --read-only-tmpfs --unsetenv-all --remote --debug --tls --tlsverify --";
const OCI_SHORT_SWITCHES: [char; 6] = ['i', 't', 'd', 'P', 'q', 'D'];

pub fn is_runner(name: &str) -> bool {
    RUNNERS.contains(&name)
}

/// Whether a program of this name runs whatever it is told to, and so identifies nothing.
pub fn is_generic(name: &str) -> bool {
    is_runner(name) || is_interpreter(name) || WRAPPERS.contains(&name)
}

/// Whether the system's own program of this name can be no MCP server, whatever it reads.
pub fn is_text_filter(name: &str) -> bool {
    text_filters().any(|filter| filter == name)
}

pub fn text_filters() -> impl Iterator<Item = &'static str> {
    TEXT_FILTERS.split(' ')
}

fn is_interpreter(name: &str) -> bool {
    INTERPRETERS.contains(&without_version(name.trim_end_matches(".exe")))
}

fn without_version(name: &str) -> &str {
    name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.')
}

/// Every base name under which [`package`] can find something.
pub fn all_names() -> impl Iterator<Item = String> {
    let pythons = (7..=20).map(|minor| format!("python3.{minor}"));
    RUNNERS.into_iter().chain(["python", "python3"]).map(str::to_owned).chain(pythons)
}

/// The package that a launch runs, if its launcher names one.
pub fn package(launch: &Launch) -> Option<Package> {
    find_package(launch).map(|(package, _)| package)
}

/// The same, unless the line also tells the launcher to run something else. Only then can the
/// package's name admit the launch.
pub fn sole_package(launch: &Launch) -> Option<Package> {
    let runs_more = || read(launch).is_some_and(|line| line.runs_more());
    package(launch).filter(|_| !runs_more())
}

/// Every package that the line names.
pub fn packages(launch: &Launch) -> Vec<Package> {
    let more = read(launch).into_iter().flat_map(|line| {
        let parse = move |(named, _)| Package::parse(line.ecosystem, named);
        line.packages.into_iter().skip(1).filter_map(parse)
    });
    package(launch).into_iter().chain(more).collect()
}

/// The package, and the index of the argument that names it.
pub fn find_package(launch: &Launch) -> Option<(Package, usize)> {
    let args = &launch.args;
    match launcher(launch) {
        "uv" if let Some(line) = PYPI.read(&["run"], args) => uv_run(args, line.operand?),
        "deno" => {
            let index = args.iter().position(|arg| !arg.starts_with('-') && arg != "run")?;
            let named = args[index].strip_prefix("npm:").or(args[index].strip_prefix("jsr:"))?;
            Some((Package::parse(Ecosystem::Npm, named)?, index))
        }
        "python" => python_module(args),
        _ => {
            let line = read(launch)?;
            let (named, index) = line.packages.first().copied().or(line.operand)?;
            Some((Package::parse(line.ecosystem, named)?, index))
        }
    }
}

fn launcher(launch: &Launch) -> &str {
    without_version(base_name(&launch.command).trim_end_matches(".exe").trim_end_matches(".cmd"))
}

fn read(launch: &Launch) -> Option<Line<'_>> {
    let (syntax, subcommands): (&Syntax, &[&[&str]]) = match launcher(launch) {
        "npx" | "pnpx" | "bunx" => (&NPM, &[&[]]),
        "npm" => (&NPM, &[&["exec"], &["x"]]),
        "pnpm" | "yarn" => (&NPM, &[&["dlx"]]),
        "bun" => (&NPM, &[&["x"]]),
        "uvx" => (&PYPI, &[&[]]),
        "uv" => (&PYPI, &[&["tool", "run"], &["tool", "uvx"]]),
        "pipx" => (&PYPI, &[&["run"]]),
        "docker" | "podman" | "nerdctl" => (&OCI, &[&["run"], &["container", "run"]]),
        _ => return None,
    };
    subcommands.iter().find_map(|words| syntax.read(words, &launch.args))
}

fn python_module(args: &[String]) -> Option<(Package, usize)> {
    let mut args = args.iter().map(String::as_str).zip(0..);
    let (name, index) = loop {
        match args.next()? {
            ("-m", _) => break args.next()?,
            (option, index) if option.starts_with("-m") => break (&option[2..], index),
            ("-W" | "-X", _) => drop(args.next().filter(|(value, _)| is_plain_value(value))?),
            (flag, _) if is_plain_flag(flag) => {}
            _ => return None,
        }
    };
    Some((Package::parse(Ecosystem::Pypi, name)?, index))
}

/// `uv run` runs a project's own code, unless its command is a module or is named after a package
/// that `--with` adds.
fn uv_run(args: &[String], (command, index): Word) -> Option<(Package, usize)> {
    let pypi = |text: &str| Package::parse(Ecosystem::Pypi, text);
    if args[..index].iter().any(|arg| matches!(&**arg, "-m" | "--module")) {
        return Some((pypi(command)?, index));
    }
    let added = args[..index]
        .windows(2)
        .filter(|pair| matches!(&*pair[0], "--with" | "-w"))
        .filter_map(|pair| pypi(&pair[1]));
    added
        .map(|package| (package, index))
        .find(|(package, _)| package.name == Package::pypi_name(command))
}

/// An argument and its index.
type Word<'a> = (&'a str, usize);

/// What a runner is told, up to its first operand.
struct Line<'a> {
    ecosystem: Ecosystem,
    /// Those that options name.
    packages: Vec<Word<'a>>,
    operand: Option<Word<'a>>,
    /// An option gives the command.
    has_command: bool,
}

impl Line<'_> {
    fn runs_more(&self) -> bool {
        let is_foreign = |(command, _): Word| command.contains('/') || is_generic(command);
        self.has_command
            || match self.packages.len() {
                0 => false,
                1 => self.operand.is_none_or(is_foreign),
                _ => true,
            }
    }
}

impl Syntax {
    /// Nothing, if these words are not its subcommand.
    fn read<'a>(&self, mut subcommand: &[&'a str], args: &'a [String]) -> Option<Line<'a>> {
        let mut line = Line {
            ecosystem: self.ecosystem,
            packages: Vec::new(),
            operand: None,
            has_command: false,
        };
        let mut args = args.iter().map(String::as_str).zip(0..);
        while let Some((arg, index)) = args.next() {
            let (option, inline) = arg
                .split_once('=')
                .map_or((arg, None), |(option, value)| (option, Some((value, index))));
            line.has_command |= self.command.contains(&option);
            if self.package.contains(&option) {
                line.packages.push(inline.or_else(|| args.next())?);
            } else if arg.starts_with('-') {
                if inline.is_none() && self.takes_value(arg) {
                    args.next();
                }
            } else if subcommand.is_empty() {
                line.operand = Some((arg, index));
                break;
            } else {
                subcommand = subcommand.strip_prefix(&[arg])?;
            }
        }
        subcommand.is_empty().then_some(line)
    }

    fn takes_value(&self, option: &str) -> bool {
        let is_in = |list: &str| list.split(' ').any(|listed| listed == option);
        match self.ecosystem {
            Ecosystem::Oci if option.starts_with("--") => !is_in(OCI_SWITCHES),
            // In `-ite NAME` the last letter takes it, and in `-eNAME` it is there already.
            Ecosystem::Oci => option[1..].trim_start_matches(OCI_SHORT_SWITCHES).len() == 1,
            _ => is_in(self.valued),
        }
    }
}

/// The file that an interpreter is told to run.
#[derive(Debug, PartialEq, Eq)]
pub struct Script<'a> {
    pub path: &'a str,
    /// No option before it could load other code. Only then can its digest admit the launch.
    pub runs_alone: bool,
}

pub fn script(launch: &Launch) -> Option<Script<'_>> {
    const VALUED: &str =
        "-W -X -r --require --import --loader --experimental-loader --env-file -C --conditions";
    let name = Some(base_name(&launch.command)).filter(|name| is_interpreter(name))?;
    let (mut args, mut runs_alone) = (launch.args.iter().map(String::as_str), true);
    loop {
        match args.next()? {
            "-c" | "-m" | "-e" | "--eval" | "-p" | "--print" | "-" => return None,
            "run" if matches!(name, "bun" | "bun.exe" | "deno") => {}
            path if !path.starts_with('-') => return Some(Script { path, runs_alone }),
            flag if VALUED.split(' ').any(|valued| valued == flag) => {
                let value = args.next()?;
                runs_alone &= matches!(flag, "-W" | "-X") && is_plain_value(value);
            }
            flag => runs_alone &= is_plain_flag(flag),
        }
    }
}

/// Of Python's `-W` or `-X`. A warning filter can name a module, and `-X` a folder of compiled code.
fn is_plain_value(value: &str) -> bool {
    !value.contains(['.', '='])
}

fn is_plain_flag(arg: &str) -> bool {
    const PLAIN: &str = "-u -B -O -OO -P -I -E -s -S -q -b --no-warnings --no-deprecation --trace-warnings \
                         --enable-source-maps --experimental-strip-types --max-old-space-size --stack-size";
    PLAIN.split(' ').any(|plain| Some(plain) == arg.split('=').next())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn launch(line: &str) -> Launch {
        let mut words = line.split(' ').map(String::from);
        Launch { command: words.next().unwrap(), args: words.collect(), ..Launch::default() }
    }

    #[test]
    fn runners_name_their_package() {
        for (line, expected) in [
            ("/usr/bin/npx -y @scope/server@1.2 --port 1", Some(("@scope/server", Some("1.2")))),
            ("npx --registry http://r.test -p kit kit-mcp", Some(("kit", None))),
            ("npm exec --yes -- server", Some(("server", None))),
            ("pnpm dlx server", Some(("server", None))),
            ("uvx --python 3.12 My_Server==2", Some(("my-server", Some("2")))),
            ("uv --directory /x tool run --from=kit[mcp] kit", Some(("kit", None))),
            ("python3.12 -u -m my_server", Some(("my-server", None))),
            ("python -X utf8 -W ignore -mmy_server", Some(("my-server", None))),
            ("python -X pycache_prefix=/tmp -m my_server", None),
            ("deno run -A npm:@scope/server", Some(("@scope/server", None))),
            (
                "docker run -i --rm -e KEY r.test:5000/a/b:v1 stdio",
                Some(("r.test:5000/a/b", Some("v1"))),
            ),
            ("npm install server", None),
            ("uv run server.py", None),
            ("python server.py -m x", None),
            ("npx ./folder", None),
            ("npx owner/repository", None),
            ("npx good@npm:other", None),
            ("npx good@../other", None),
            (
                "uvx --from git+https://me:pw@x.test/a@v2 good",
                Some(("git+https://x.test/a", Some("v2"))),
            ),
            ("uv run --with Kit==2 --python 3.13 kit", Some(("kit", Some("2")))),
            ("uv run --with good evil.py", None),
            ("uv --directory /x run -m kit", Some(("kit", None))),
            ("podman run --new-option x -ite A -eB=1 --init image", Some(("image", None))),
        ] {
            let found = package(&launch(line));
            assert_eq!(
                found.as_ref().map(|found| (&*found.name, found.version.as_deref())),
                expected,
                "{line}"
            );
        }
    }

    #[test]
    fn a_package_does_not_vouch_for_another_command() {
        for (line, is_sole) in [
            ("npx -y kit -p other -c x node", true),
            ("npx -p kit kit-mcp", true),
            ("pnpm --package=kit dlx kit-mcp", true),
            ("uvx --from kit --python 3.12 kit-mcp", true),
            ("docker run -i kit --entrypoint x", true),
            ("npx -p kit node other.js", false),
            ("npx -p kit ./other", false),
            ("npx -p kit -c other", false),
            ("npx --call=other kit", false),
            ("npx -p kit npx other", false),
            ("npm exec -p kit -p other -- other", false),
            ("npm exec -p kit", false),
            ("uvx --from kit python3.12 other.py", false),
            ("pipx run --spec kit /bin/other", false),
            ("docker run --entrypoint=sh kit", false),
        ] {
            let launch = launch(line);
            assert_eq!(package(&launch).unwrap().name, "kit", "{line}");
            assert_eq!(sole_package(&launch).is_some(), is_sole, "{line}");
        }
    }

    #[test]
    fn a_script_is_found_behind_options() {
        for (line, expected) in [
            ("/v/bin/python3.11 -u server.py x", Some(("server.py", true))),
            ("python -W ignore -X utf8 server", Some(("server", true))),
            ("node --max-old-space-size=100 server.js", Some(("server.js", true))),
            ("python -cpass server.py", Some(("server.py", false))),
            ("node -r ./other.js server.js", Some(("server.js", false))),
            ("python -m lint server.py", None),
            ("./other server.py", None),
        ] {
            assert_eq!(
                script(&launch(line)).map(|script| (script.path, script.runs_alone)),
                expected,
                "{line}"
            );
        }
    }
}
