//! The limiter's certificate, and the authority for its callers'.

use std::error::Error;
use std::path::Path;
use std::sync::{Arc, Mutex};

use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig};

use crate::{cryptography, locked};

/// Clones share one certificate, so a renewal reaches them all.
#[derive(Clone)]
pub struct Tls {
    acceptor: Arc<Mutex<TlsAcceptor>>,
}

impl Tls {
    /// From PEM files. With an `authority`, callers may show a certificate from it.
    pub fn load(
        chain: &Path,
        key: &Path,
        authority: Option<&Path>,
    ) -> Result<Tls, Box<dyn Error + Send + Sync>> {
        // The parser's own message could quote a line of the key.
        let key = PrivateKeyDer::from_pem_file(key)
            .map_err(|_| format!("cannot read a PEM private key from {}", key.display()))?;
        let mut verifier = WebPkiClientVerifier::no_client_auth();
        if let Some(authority) = authority {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(certificates(authority)?);
            verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), cryptography())
                .allow_unauthenticated()
                .build()?;
        }
        let mut config = ServerConfig::builder_with_provider(cryptography())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(certificates(chain)?, key)?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Tls { acceptor: Arc::new(Mutex::new(Arc::new(config).into())) })
    }

    /// Serves new connections with the certificate of `renewed`.
    pub fn renew(&self, renewed: &Tls) {
        *locked(&self.acceptor) = renewed.acceptor();
    }

    pub(super) fn acceptor(&self) -> TlsAcceptor {
        locked(&self.acceptor).clone()
    }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let certificates = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
    certificates.map_err(|error| format!("cannot read {}: {error}", path.display()))
}
