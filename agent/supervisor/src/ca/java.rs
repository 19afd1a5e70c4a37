//! Java's trust stores.

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use rustls::pki_types::CertificateDer;

/// The password that the JDK's own store has. A store of certificates holds no secret.
const PASSWORD: &str = "changeit";

pub fn options(store: &std::path::Path) -> String {
    let property = "-Djavax.net.ssl.trustStore";
    format!("{property}={} {property}Type=JKS {property}Password={PASSWORD}", store.display())
}

/// A store in the JKS format, which every JDK reads. `sun.security.provider.JavaKeyStore` has it.
pub fn store(certificates: &[CertificateDer]) -> Vec<u8> {
    const TRUSTED_CERTIFICATE: u32 = 2;
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let mut store = [0xfeed_feed, 2, certificates.len() as u32].map(u32::to_be_bytes).concat();
    for (index, certificate) in certificates.iter().enumerate() {
        let (alias, created, length) =
            (text(&format!("root-{index}")), [0; 8], (certificate.len() as u32).to_be_bytes());
        store.extend(
            [
                &TRUSTED_CERTIFICATE.to_be_bytes()[..],
                &alias,
                &created,
                &text("X.509"),
                &length,
                certificate,
            ]
            .concat(),
        );
    }
    let password: Vec<_> = PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let seal =
        digest(&SHA1_FOR_LEGACY_USE_ONLY, &[&password[..], b"Mighty Aphrodite", &store].concat());
    [&store, seal.as_ref()].concat()
}
