//! `mcpward run` on a cgroup that the test makes and removes.

use std::{fs, path::PathBuf};

use rustix::process::Signal;

use super::{Finished, STATE, Scene, Talk, eventually, signal, state};

pub struct Cgroup(pub PathBuf);

impl Cgroup {
    /// The folder of the cgroup that `/proc/PID/cgroup` names.
    pub fn folder(listing: &str) -> PathBuf {
        let mounts = procfs::process::Process::myself().unwrap().mountinfo().unwrap();
        let mount = mounts.into_iter().find(|mount| mount.fs_type == "cgroup2").unwrap();
        let name = listing.lines().find_map(|line| line.strip_prefix("0::")).unwrap();
        mount.mount_point.join(std::path::Path::new(name).strip_prefix(mount.root).unwrap())
    }

    pub fn new() -> Self {
        let own = Self::folder(&fs::read_to_string("/proc/self/cgroup").unwrap());
        Self::at(own.join(format!("mcpward-test-{}", uuid::Uuid::new_v4())))
    }

    pub fn at(folder: PathBuf) -> Self {
        fs::create_dir(&folder).unwrap();
        Self(folder)
    }

    /// A command line that joins the cgroup and then becomes `line`.
    pub fn enter(&self, line: &str) -> String {
        format!(r#"sh -c 'echo 0 > "$0/cgroup.procs" && exec "$@"' {} {line}"#, self.0.display())
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        fs::write(self.0.join("cgroup.kill"), "1").unwrap();
        eventually("the cgroup's removal", || fs::remove_dir(&self.0).is_ok());
    }
}

pub struct Daemon {
    pub agent: Talk,
    pub cgroup: Cgroup,
}

impl Daemon {
    pub fn start(scene: &Scene, flags: &str) -> Self {
        Self::on(Cgroup::new(), scene, flags)
    }

    pub fn on(cgroup: Cgroup, scene: &Scene, flags: &str) -> Self {
        Self::with(cgroup, scene, "", flags)
    }

    pub fn with(cgroup: Cgroup, scene: &Scene, variables: &str, flags: &str) -> Self {
        let agent = scene.start(&format!(
            "env {variables} mcpward run --cgroup {} {STATE} {flags}",
            cgroup.0.display()
        ));
        eventually("the agent's start", || {
            assert!(state(agent.pid()).is_some(), "{}", agent.stderr());
            agent.stderr().contains("ready: ")
        });
        Self { agent, cgroup }
    }

    /// The agent's child that runs this hidden subcommand.
    pub fn helper(&self, name: &str) -> u32 {
        let pid = self.agent.pid();
        let runs = |child: &u32| {
            fs::read_to_string(format!("/proc/{child}/cmdline"))
                .unwrap_or_default()
                .split('\0')
                .nth(1)
                == Some(name)
        };
        let mut found = None;
        eventually(name, || {
            let lists: String = fs::read_dir(format!("/proc/{pid}/task"))
                .unwrap()
                .flatten()
                .flat_map(|task| fs::read_to_string(task.path().join("children")))
                .collect();
            found = lists.split_whitespace().flat_map(str::parse).find(runs);
            found.is_some()
        });
        found.unwrap()
    }

    /// Returns once another has taken its place.
    pub fn kill_worker(&self) {
        let old = self.helper("worker");
        signal(old, Signal::KILL);
        eventually("another worker", || self.helper("worker") != old);
    }

    pub fn reload(&self, scene: &Scene, policy: &str) {
        let reloads = || self.agent.stderr().matches("reloaded").count();
        let before = reloads();
        scene.write("policy", policy);
        eventually("a reload", || reloads() > before);
    }

    pub fn stop(self) -> Finished {
        signal(self.agent.pid(), Signal::TERM);
        self.agent.wait()
    }
}
