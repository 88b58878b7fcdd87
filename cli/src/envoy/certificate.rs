//! Gives Envoy the listener's certificate through a discovery file, because Envoy reloads a certificate
//! only if it comes from one.

use std::path::{Path, absolute};

use anyhow::{Result, anyhow};
use levee_central::server::Tls;
use tokio_rustls::rustls;

use super::config::{fill, string};

#[derive(Clone, Copy)]
pub struct KeyPair<'a> {
    pub chain: &'a Path,
    pub key: &'a Path,
}

impl KeyPair<'_> {
    /// Checks that the certificate and the key load and match. Envoy would start with a bad pair, and
    /// then fail every handshake.
    pub fn check(self) -> Result<()> {
        self.load().map(drop)
    }

    pub fn load(self) -> Result<Tls> {
        let (chain, key) = (self.chain.display(), self.key.display());
        Tls::load(self.chain, self.key, None).map_err(|error| match error.downcast_ref() {
            Some(rustls::Error::InconsistentKeys(_)) => {
                anyhow!("the key in {key} does not match the first certificate in {chain}")
            }
            Some(rustls::Error::NoCertificatesPresented) => {
                anyhow!("{chain} holds no PEM certificate")
            }
            Some(rustls::Error::General(_)) => {
                anyhow!("the key in {key} must be RSA of 2,048 to 4,096 bits, P-256 or P-384")
            }
            _ => anyhow!("cannot serve TLS with {chain} and {key}: {error}"),
        })
    }

    /// Returns a discovery file that names the two files. Envoy reads them again whenever something is
    /// renamed into the folder of either.
    pub fn discovery_file_with_paths(self) -> Result<String> {
        let source = |path| absolute(path).map(|path| format!("{{ filename: {} }}", string(path)));
        Ok(discovery_file(&source(self.chain)?, &source(self.key)?))
    }

    /// Returns a discovery file with both files inline. It contains the private key, so it must be kept
    /// private.
    pub fn discovery_file_with_contents(self) -> Result<String> {
        let source = |path| {
            let pem = std::fs::read(path)?;
            anyhow::Ok(
                serde_json::json!({ "inline_string": String::from_utf8_lossy(&pem) }).to_string(),
            )
        };
        Ok(discovery_file(&source(self.chain)?, &source(self.key)?))
    }
}

fn discovery_file(chain: &str, key: &str) -> String {
    format!(
        "resources:
  - \"@type\": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.Secret
    name: certificate
    tls_certificate:
      certificate_chain: {chain}
      private_key: {key}
"
    )
}

/// Returns the field that makes a filter chain serve TLS.
pub(super) fn transport_socket(discovery_file: &Path) -> String {
    fill(include_str!("tls.yaml"), &[("$PATH", &string(discovery_file))])
}
