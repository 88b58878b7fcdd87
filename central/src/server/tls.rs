//! The limiter's certificate.

use std::error::Error;
use std::path::Path;
use std::sync::Arc;

use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

#[derive(Clone)]
pub struct Tls {
    pub(super) acceptor: TlsAcceptor,
}

impl Tls {
    /// From PEM files.
    pub fn load(chain: &Path, key: &Path) -> Result<Tls, Box<dyn Error + Send + Sync>> {
        let certificates = CertificateDer::pem_file_iter(chain).and_then(Iterator::collect);
        let certificates =
            certificates.map_err(|error| format!("cannot read {}: {error}", chain.display()))?;
        // The parser's own message could quote a line of the key.
        let key = PrivateKeyDer::from_pem_file(key)
            .map_err(|_| format!("cannot read a PEM private key from {}", key.display()))?;
        #[expect(deprecated, reason = "the other provider adds minutes of C to every build")]
        let provider = Arc::new(ring::default_provider());
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(certificates, key)?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Tls { acceptor: Arc::new(config).into() })
    }
}
