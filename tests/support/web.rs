//! Servers that listen, and a client for them.

use std::{
    net::TcpListener,
    sync::atomic::{AtomicU16, Ordering},
};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use super::{STATE, Scene, Talk, quote};

/// It stays free, being below those that the kernel gives to other tests.
pub fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let first = 20_000 + (std::process::id() % 100) as u16 * 100;
    std::iter::repeat_with(|| first + NEXT.fetch_add(1, Ordering::Relaxed))
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap()
}

pub struct Listener {
    pub talk: Talk,
    pub port: u16,
}

impl Listener {
    pub fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.port)
    }

    pub fn https(&self, path: &str) -> String {
        format!("https://localhost:{}{path}", self.port)
    }
}

impl Scene {
    /// Starts a server that prints its port, outside any agent's scope.
    pub fn listen(&self, line: &str) -> Listener {
        let mut talk = self.start(line);
        Listener { port: talk.receive().as_u64().unwrap() as u16, talk }
    }

    pub fn gateway(&self, flags: &str) -> Listener {
        self.gateway_with("", flags)
    }

    pub fn gateway_with(&self, variables: &str, flags: &str) -> Listener {
        let talk = self.start(&format!(
            "env {variables} mcpward gateway policy {STATE} --listen 127.0.0.1:0 {flags}"
        ));
        talk.await_stderr("events go to");
        let port = talk
            .stderr()
            .split("127.0.0.1:")
            .nth(1)
            .unwrap()
            .split(';')
            .next()
            .unwrap()
            .parse()
            .unwrap();
        Listener { talk, port }
    }

    /// Makes root.pem, which every later command trusts, and server.pem.
    pub fn with_certificates(self) -> Self {
        let mut root = CertificateParams::default();
        root.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        root.distinguished_name.push(DnType::CommonName, "the server's own CA");
        let root = CertifiedIssuer::self_signed(root, KeyPair::generate().unwrap()).unwrap();
        let names = ["localhost", "127.0.0.1", "mcp.test", "other.test"].map(String::from);
        let key = KeyPair::generate().unwrap();
        let leaf = CertificateParams::new(names).unwrap().signed_by(&key, &root).unwrap();
        self.write("root.pem", &root.pem());
        self.write("server.pem", &(leaf.pem() + &root.pem() + &key.serialize_pem()));
        self
    }
}

/// Posts `body`, with none of the headers that an SDK would add.
pub fn curl(url: &str, body: &str) -> String {
    format!(
        "curl -sS -m 60 -H content-type:application/json --data-binary {} {}",
        quote(body),
        quote(url)
    )
}

/// A network namespace of its own, kept by a process that sleeps in it.
pub struct Namespace(pub Talk);

impl Namespace {
    pub fn new(scene: &Scene) -> Self {
        let mut holder =
            scene.start("unshare --net sh -c 'ip link set lo up && echo up && exec cat'");
        assert_eq!(holder.next_line().unwrap(), "up\n");
        Self(holder)
    }

    pub fn enter(&self, line: &str) -> String {
        format!("nsenter --net --target {} {line}", self.0.pid())
    }
}
