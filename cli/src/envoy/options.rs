//! The options that `levee run` and `levee export envoy` share.

use std::path::{PathBuf, absolute};

use anyhow::{Context, Result, ensure};

use super::certificate::KeyPair;
use super::module::Build;
use super::origin::Origin;
use crate::endpoint::Upstream;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Use the native module, which is faster and has no sandbox. It needs Envoy 1.40 or later
    #[arg(long)]
    native: bool,
    /// Serve HTTPS and HTTP/2 with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's PEM private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Trust this PEM certificate authority for an https:// origin [default: the system's]
    #[arg(long, value_name = "FILE", requires = "upstream")]
    upstream_ca: Option<PathBuf>,
    /// Send the origin its own name as Host, and the client's as X-Forwarded-Host
    #[arg(long, requires = "upstream")]
    rewrite_host: bool,
    /// Append a line of JSON for each request, which replay and tune read. It holds no query and no key
    #[arg(long, value_name = "FILE")]
    pub access_log: Option<PathBuf>,
}

impl Options {
    pub fn build(&self) -> Build {
        if self.native { Build::Native } else { Build::Wasm }
    }

    pub fn key_pair(&self) -> Option<KeyPair<'_>> {
        Some(KeyPair { chain: self.tls_cert.as_deref()?, key: self.tls_key.as_deref()? })
    }

    /// Returns the input files that these options name, so that no output overwrites one.
    pub fn inputs(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.tls_cert, &self.tls_key, &self.upstream_ca].into_iter().flatten()
    }

    pub fn origin<'a>(&self, upstream: &'a Upstream) -> Result<Origin<'a>> {
        ensure!(
            upstream.is_tls || self.upstream_ca.is_none(),
            "--upstream-ca needs an --upstream that starts with https://"
        );
        let authority_file = match &self.upstream_ca {
            None if upstream.is_tls => Some(openssl_probe::probe().cert_file.context(
                "cannot find the system's certificate authorities; install them, or give --upstream-ca",
            )?),
            given => given.clone(),
        };
        let authority_file = authority_file.map(absolute).transpose()?;
        Ok(Origin { upstream, authority_file, rewrites_host: self.rewrite_host })
    }
}
