//! A connection that opens with a ClientHello: refused, passed through or terminated.

use std::{
    collections::{HashMap, HashSet},
    io,
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

use bytes::BytesMut;
use mcpward_common::hello::{self, Hello};
use mcpward_engine::{
    mcp::Session,
    policy::Policy,
    web::{Location, TlsPlan},
};
use mcpward_os::{ipc::Favour, lock};
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::Acceptor,
    sign::{CertifiedKey, SingleCertAndKey},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional_with_sizes},
    time::timeout,
};
use tokio_rustls::TlsAcceptor;

use super::{
    Conduit,
    place::Call,
    streams::{READ_BYTES, Rewound, Stream},
    trust::{HTTP1, HTTP2, provider},
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Node finishes the handshake before it looks at the certificate, and then just closes.
const REJECTION_WINDOW: Duration = Duration::from_millis(500);
/// Short, so that a rotated CA is in use at once.
const CERTIFICATE_LIFE: Duration = Duration::from_secs(1);
const MAX_TRUSTING: usize = 16 * 1024;
/// A fatal `access_denied` alert.
const DENIED: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];

#[derive(Default)]
pub struct Certificates {
    by_host: Mutex<HashMap<String, (Instant, Arc<CertifiedKey>)>>,
    /// Processes that have accepted one. If such a process drops a handshake, it has other reasons.
    trusting: Mutex<HashSet<Option<u32>>>,
}

#[derive(Default)]
struct Offer {
    name: Option<String>,
    protocols: Vec<Vec<u8>>,
}

/// Returns the decrypted stream and its first bytes, unless the connection has been dealt with.
pub async fn open(
    conduit: &mut Conduit,
    mut client: Stream,
    mut buffer: BytesMut,
) -> io::Result<Option<(Stream, BytesMut)>> {
    let offer = timeout(HANDSHAKE_TIMEOUT, read_hello(&mut client, &mut buffer)).await??;
    let dialled = Location { tls: true, ..conduit.target.clone() };
    let named = offer.name.and_then(|name| Location::new(true, &name, Some(dialled.port), ""));
    // First, so that a change during the dial is heard of.
    let mut orders = conduit.web.hub.subscribe();
    let policy = conduit.web.hub.policy();
    // A name that the policy does not know is no way round a tunnel that it does, or round a denied
    // address. An address that is allowed may have other sites too.
    let is_covered = |host: &Location| plan(conduit, &policy, host) != TlsPlan::Unknown;
    let is_denied = || {
        let call = Call::opaque(dialled.clone());
        let conversation = conduit.web.conversations.of_client(conduit, &call, false);
        conversation.with(|session, policy, _| session.is_denied(policy))
    };
    let counts = |named: &Location| {
        is_covered(named) || !is_covered(&dialled) || (conduit.tunnels.is_empty() && !is_denied())
    };
    let host = named.filter(counts).unwrap_or(dialled);
    let plan = plan(conduit, &policy, &host);
    if plan == TlsPlan::Terminate {
        conduit.web.discovered.note_termination(&conduit.caller, &host);
        conduit.aim_at(host);
        return terminate(conduit, Rewound::stream(buffer, client), offer.protocols).await;
    }
    if plan != TlsPlan::Ignore
        && tell(conduit, &host, |session, policy, now| {
            session.judge_host(policy, plan == TlsPlan::Opaque, now)
        })
        .await
    {
        conduit.relayed().into_iter().for_each(|relayed| relayed.note_denial());
        client.write_all(&DENIED).await?;
        return Ok(None);
    }
    conduit.relayed().into_iter().for_each(|relayed| relayed.release_stderr());
    let mut server = conduit.dial().await?;
    server.write_all(&buffer).await?;
    let denial = async {
        while orders.changed().await.is_ok() {
            let plan = orders.borrow().policy.tls_plan(&host);
            let judge = |session: &mut Session, policy: &Policy, now| {
                session.judge_host(policy, plan == TlsPlan::Opaque, now)
            };
            // A host that is now to be inspected has to connect again.
            if plan == TlsPlan::Terminate
                || (plan != TlsPlan::Ignore && tell(conduit, &host, judge).await)
            {
                break;
            }
        }
    };
    tokio::select! {
        copied = copy_bidirectional_with_sizes(&mut client, &mut server, READ_BYTES, READ_BYTES) => copied.map(|_| None),
        () = denial => Ok(None),
    }
}

/// The policy's plan, or termination for a program that was seen speaking MCP to this host.
fn plan(conduit: &Conduit, policy: &Policy, host: &Location) -> TlsPlan {
    let may_discover = policy.enforces() && !policy.watch().every_host;
    match policy.tls_plan(host) {
        TlsPlan::Unknown
            if may_discover && conduit.web.discovered.contains(&conduit.caller, host) =>
        {
            TlsPlan::Terminate
        }
        plan => plan,
    }
}

/// Returns whether `judge` refused. TLS has no room for the reason, so that goes to stderr.
async fn tell(
    conduit: &Conduit,
    host: &Location,
    judge: impl FnOnce(&mut Session, &Policy, SystemTime) -> Option<String>,
) -> bool {
    let refusal = conduit
        .web
        .conversations
        .of_client(conduit, &Call::opaque(host.clone()), false)
        .with(judge);
    if let Some((line, relayed)) = refusal.as_ref().zip(conduit.relayed()) {
        relayed.say(line).await;
    }
    refusal.is_some()
}

async fn read_hello(client: &mut Stream, buffer: &mut BytesMut) -> io::Result<Offer> {
    let (mut acceptor, mut fed) = (Acceptor::default(), 0);
    loop {
        if fed == buffer.len() && client.read_buf(buffer).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        fed += acceptor.read_tls(&mut &buffer[fed..])?;
        match acceptor.accept() {
            Ok(None) => {}
            Ok(Some(accepted)) => {
                let hello = accepted.client_hello();
                let protocols = hello.alpn().into_iter().flatten().map(<[u8]>::to_vec).collect();
                return Ok(Offer { name: hello.server_name().map(str::to_owned), protocols });
            }
            // Too old or too odd for rustls, which is no way round a rule on its host.
            Err(_) => {
                let name = match hello::look(|offset| buffer.get(offset as usize).copied()) {
                    Hello::Name { start, length } => {
                        buffer.get(start as usize..(start + length) as usize)
                    }
                    Hello::Other | Hello::Nameless | Hello::Unclear => None,
                };
                return Ok(Offer {
                    name: name.map(|name| String::from_utf8_lossy(name).into_owned()),
                    ..Offer::default()
                });
            }
        }
    }
}

async fn terminate(
    conduit: &Conduit,
    client: Stream,
    offered: Vec<Vec<u8>>,
) -> io::Result<Option<(Stream, BytesMut)>> {
    let certificate = certificate(conduit)
        .await
        .inspect_err(|error| tracing::error!("cannot make a certificate: {error}"))?;
    let builder = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?;
    let mut config = builder
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(certificate)));
    config.alpn_protocols = [HTTP2, HTTP1]
        .into_iter()
        .map(Vec::from)
        .filter(|protocol| offered.contains(protocol))
        .collect();
    config.send_tls13_tickets = 0;

    let trusting = &conduit.web.certificates.trusting;
    if let Ok(Ok(mut plain)) =
        timeout(HANDSHAKE_TIMEOUT, TlsAcceptor::from(Arc::new(config)).accept(client)).await
    {
        let mut first = BytesMut::with_capacity(4096);
        if !matches!(
            timeout(REJECTION_WINDOW, plain.read_buf(&mut first)).await,
            Ok(Ok(0) | Err(_))
        ) {
            let mut trusting = lock(trusting);
            if trusting.len() == MAX_TRUSTING {
                trusting.clear();
            }
            trusting.insert(conduit.caller.pid);
            return Ok(Some((Box::new(plain), first)));
        }
    }
    if !lock(trusting).contains(&conduit.caller.pid) {
        // If the host is denied, trust would not help.
        let judge = |session: &mut Session, policy: &Policy, now| {
            session.judge_host(policy, true, now).or_else(|| session.judge_distrust(policy, now))
        };
        tell(conduit, &conduit.target, judge).await;
    }
    Ok(None)
}

async fn certificate(conduit: &Conduit) -> io::Result<Arc<CertifiedKey>> {
    let (cache, host) = (&conduit.web.certificates.by_host, &conduit.target.host);
    lock(cache).retain(|_, (made, _)| made.elapsed() < CERTIFICATE_LIFE);
    if let Some((_, certificate)) = lock(cache).get(host) {
        return Ok(certificate.clone());
    }
    let (pem, _) = conduit
        .relayed()
        .ok_or(io::ErrorKind::Unsupported)?
        .request(Favour::Certificate { host: host.clone() })
        .await?;
    let (leaf, key) = (CertificateDer::from_pem_slice(&pem), PrivateKeyDer::from_pem_slice(&pem));
    let certificate = CertifiedKey::from_der(
        vec![leaf.map_err(io::Error::other)?],
        key.map_err(io::Error::other)?,
        &provider(),
    );
    let certificate = Arc::new(certificate.map_err(io::Error::other)?);
    lock(cache).insert(host.clone(), (Instant::now(), certificate.clone()));
    Ok(certificate)
}
