//! The bundle that a client is given.

use std::{fs, os::unix::fs::PermissionsExt};

use rustix::process::Signal;

use super::*;

const USER: &str = "setpriv --reuid 54321 --regid 54321 --clear-groups";
const SHOW: &str = r#"-c 'cat "$SSL_CERT_FILE"'"#;

/// The second line of a certificate, which no other has.
fn telltale(pem: &str) -> &str {
    pem.lines().nth(1).unwrap()
}

/// Whether the bundle has the client's own root, and the agent's.
fn holds(scene: &Scene, bundle: &str) -> [bool; 2] {
    let ours = scene.run("mcpward ca show --state-dir state").success();
    [scene.read("root.pem"), ours].map(|pem| bundle.contains(telltale(&pem)))
}

#[test]
#[ignore = "needs root"]
fn a_child_inherits_the_earlier_roots_and_keeps_them_after_a_stop() {
    let host = Host::new(REMOVE);
    let server = host.scene.listen("node odd_server.js tls");
    let shell = host.compiled_client("dash", "client");
    assert_eq!(
        holds(&host.scene, &host.run(&format!("{USER} {shell} {SHOW}")).success()),
        [true; 2]
    );

    let mut client = host.start(&format!(
        "{USER} {shell} -c 'echo; read go; cd /; curl -sS {}'",
        server.https("/?page=fine")
    ));
    client.next_line();
    let (_cgroup, scene) = host.end(Signal::TERM);
    scene.run("mv state gone").success();
    client.send("");
    assert_eq!(client.finish().success(), "fine");
    scene.run("mv gone state").success();
}

#[test]
#[ignore = "needs root"]
fn a_client_whose_parent_strips_variables_gets_the_systems_roots_and_ours() {
    let host = Host::new(REMOVE);
    let bundle =
        host.run(&format!("env -i {} {SHOW}", host.compiled_client("dash", "client"))).success();
    assert_eq!(holds(&host.scene, &bundle), [false, true]);
    assert!(
        bundle
            .contains(telltale(&fs::read_to_string("/etc/ssl/certs/ca-certificates.crt").unwrap()))
    );
}

#[test]
#[ignore = "needs root"]
fn the_bundle_is_there_in_a_container_and_in_a_clients_own_sandbox() {
    let host = Host::new(REMOVE);
    let shell = host.compiled_client("dash", "client");
    let hidden = |line: &str| {
        format!(
            "unshare --mount sh -c {}",
            quote(&format!("mount -t tmpfs none /run && exec {line}"))
        )
    };
    let sandboxed = format!("{shell} -c {}", quote(&hidden(&format!("sh {SHOW}"))));
    for line in [hidden(&format!("{shell} {SHOW}")), sandboxed] {
        assert_eq!(holds(&host.scene, &host.run(&line).success()), [true; 2], "{line}");
    }
}

#[test]
#[ignore = "needs root"]
fn earlier_roots_are_read_with_the_users_rights() {
    let host = Host::new(REMOVE);
    let line = format!("{USER} {} {SHOW}", host.compiled_client("dash", "client"));
    fs::set_permissions(host.scene.path("root.pem"), fs::Permissions::from_mode(0o600)).unwrap();
    assert_eq!(holds(&host.scene, &host.run(&line).success()), [false, true]);
}

#[test]
#[ignore = "needs root"]
fn nothing_is_written_as_root_where_a_user_has_laid_a_link() {
    let host = Host::new(REMOVE);
    let shell = host.compiled_client("dash", "client");
    host.scene.run("mkdir -m 755 roots").success();
    let target = host.scene.path("roots").display().to_string();
    let trap = format!(
        "mount -t tmpfs none /dev/shm && mount -t tmpfs -o mode=555 none /run && ln -s {target} /run/mcpward && exec {USER} {shell} {SHOW}"
    );
    assert_eq!(
        holds(&host.scene, &host.run(&format!("unshare --mount sh -c {}", quote(&trap))).success()),
        [true; 2]
    );
    assert_eq!(fs::read_dir(target).unwrap().count(), 0);
}
