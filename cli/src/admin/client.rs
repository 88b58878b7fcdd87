//! Makes the HTTP client with which commands reach an admin port, over TLS if its address says so.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use ureq::Agent;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use crate::endpoint::Upstream;

pub const TIMEOUT: Duration = Duration::from_secs(20);

/// Without an `authority`, it trusts the system's.
pub fn agent(admin: &Upstream, authority: Option<&Path>) -> Result<Agent> {
    ensure!(
        admin.is_tls || authority.is_none(),
        "--admin-ca needs an --admin that starts with https://"
    );
    let roots = match authority {
        Some(path) => RootCerts::new_with_certs(&certificates(path)?),
        None => RootCerts::PlatformVerifier,
    };
    let config = Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(roots).build())
        .timeout_global(Some(TIMEOUT))
        .http_status_as_error(false)
        .max_redirects(0)
        .proxy(None);
    Ok(config.build().new_agent())
}

pub fn url(admin: &Upstream, path: &str) -> String {
    let scheme = if admin.is_tls { "https" } else { "http" };
    format!("{scheme}://{}{path}", admin.endpoint)
}

/// Explains a call that got no response.
pub fn unreachable(admin: &Upstream, error: ureq::Error) -> anyhow::Error {
    // A TLS server answers plain HTTP with an alert, which cannot be parsed as a response.
    let advice = if !admin.is_tls && matches!(error, ureq::Error::Protocol(_)) {
        ". If it serves TLS, start --admin with https://"
    } else if error.to_string().contains("UnknownIssuer") {
        ". Give the authority that signed it with --admin-ca"
    } else {
        ""
    };
    anyhow!("cannot reach a limiter's admin port at {admin}: {error}{advice}")
}

fn certificates(path: &Path) -> Result<Vec<Certificate<'static>>> {
    let found: Vec<CertificateDer> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(!found.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(found.iter().map(|der| Certificate::from_der(der).to_owned()).collect())
}
