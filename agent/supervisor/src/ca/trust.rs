//! The variables by which `exec` has its command trust the CA, besides what it trusts already.

use std::{
    env,
    fs::{self, Permissions},
    io,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use mcpward_os::sys::Credentials;
use rustls::pki_types::{CertificateDer, pem::PemObject};

use super::{Authority, java, to_pem};

type Certificates = Vec<CertificateDer<'static>>;

/// Where the files for the command in this cgroup are. Its user cannot read the state folder.
fn folder(cgroup: &Path) -> PathBuf {
    Path::new("/run").join(cgroup.file_name().unwrap_or_default())
}

pub fn remove(cgroup: &Path) {
    // It may never have been made.
    let _ = fs::remove_dir_all(folder(cgroup));
}

/// The certificates in the file or folder that a variable names.
fn named_by(variable: &str) -> Option<Certificates> {
    let path = PathBuf::from(env::var_os(variable).filter(|path| !path.is_empty())?);
    let (file, folder) = if path.is_dir() { (None, Some(&*path)) } else { (Some(&*path), None) };
    Some(rustls_native_certs::load_certs_from_paths(file, folder).certs)
}

/// Java announces `JAVA_TOOL_OPTIONS` on stderr, so that is set only `with_java`.
pub fn arrange(
    command: &mut Command,
    user: Option<&Credentials>,
    cgroup: &Path,
    authority: &Authority,
    with_java: bool,
) -> io::Result<()> {
    let folder = &folder(cgroup);
    fs::create_dir(folder)?;
    fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    let write = |name: &str, bytes: &[u8]| {
        let path = folder.join(name);
        fs::write(&path, bytes)
            .and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o644)))
            .map(|()| path)
    };
    let with_ours = |roots: &[CertificateDer<'static>]| {
        [roots, std::slice::from_ref(&authority.certificate)].concat()
    };
    // This follows `SSL_CERT_FILE` and `SSL_CERT_DIR`.
    let usual = rustls_native_certs::load_native_certs().certs;
    let curl = named_by("CURL_CA_BUNDLE");
    for (variable, roots) in [
        ("SSL_CERT_FILE", Some(&usual)),
        (
            "REQUESTS_CA_BUNDLE",
            named_by("REQUESTS_CA_BUNDLE").as_ref().or(curl.as_ref()).or(Some(&usual)),
        ),
        ("CURL_CA_BUNDLE", curl.as_ref()),
        ("NODE_EXTRA_CA_CERTS", Some(&named_by("NODE_EXTRA_CA_CERTS").unwrap_or_default())),
    ] {
        if let Some(roots) = roots {
            let bundle: String = with_ours(roots).iter().map(to_pem).collect();
            command.env(
                variable,
                write(&format!("{}.pem", variable.to_lowercase()), bundle.as_bytes())?,
            );
        }
    }
    if with_java {
        let given = env::var("JAVA_TOOL_OPTIONS").unwrap_or_default();
        let store = write(
            "java.jks",
            &java::store(&with_ours(&java_roots(&given, user).unwrap_or(usual))),
        )?;
        // Of two values for one property, the later counts.
        command.env("JAVA_TOOL_OPTIONS", format!("{given} {}", java::options(&store)).trim_start());
    }
    Ok(())
}

/// What is in the trust store that Java's options name, if they name one.
fn java_roots(options: &str, user: Option<&Credentials>) -> Option<Certificates> {
    let words = shlex::split(options)?;
    let property = |name| {
        words
            .iter()
            .rev()
            .find_map(|word| word.strip_prefix("-Djavax.net.ssl.trustStore")?.strip_prefix(name))
    };
    let mut keytool = Command::new("keytool");
    keytool.args(["-list", "-rfc", "-keystore", property("=")?]).stdin(Stdio::null());
    keytool.args(property("Password=").into_iter().flat_map(|password| ["-storepass", password]));
    if let Some(user) = user {
        keytool.uid(user.uid.as_raw()).gid(user.gid.as_raw());
    }
    let listing = keytool.output().ok().filter(|output| output.status.success());
    if listing.is_none() {
        tracing::warn!(
            "keytool cannot list the trust store in JAVA_TOOL_OPTIONS, so Java gets the system's roots"
        );
    }
    Some(CertificateDer::pem_slice_iter(&listing?.stdout).flatten().collect())
}
