//! Opens the admin port of a limiter that runs in this process, and reloads its tokens and its
//! certificate when they are saved.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use levee::account::key_hash;
use levee_central::server::{Guard, Port, Protocol, Reserved, Tls, TokenFile};

use crate::endpoint::{bind, listen_address};
use crate::envoy::certificate::KeyPair;
use crate::input_file::load;
use crate::limiter::{Running, random_token, token_in};
use crate::watch::Watch;

pub const DEFAULT_ADDRESS: &str = "127.0.0.1:7451";
pub const TOKEN_VARIABLE: &str = "LEVEE_ADMIN_TOKEN";

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Where the dashboard, /metrics and commands are served [default: 127.0.0.1:7451, or else a free port]
    #[arg(long, value_name = "ADDR", value_parser = listen_address)]
    admin: Option<SocketAddr>,
    /// A file of named admin tokens and their roles, which is reloaded when saved. `levee token` makes an entry
    #[arg(long, value_name = "FILE")]
    admin_tokens: Option<PathBuf>,
    /// Serve TLS on the admin port with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "admin_tls_key")]
    admin_tls_cert: Option<PathBuf>,
    /// That certificate's PEM private key
    #[arg(long, value_name = "FILE", requires = "admin_tls_cert")]
    admin_tls_key: Option<PathBuf>,
}

impl Options {
    /// Returns the input files that these options name, so that no output overwrites one.
    pub fn inputs(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.admin_tokens, &self.admin_tls_cert, &self.admin_tls_key].into_iter().flatten()
    }

    fn key_pair(&self) -> Option<KeyPair<'_>> {
        let (chain, key) = (self.admin_tls_cert.as_deref()?, self.admin_tls_key.as_deref()?);
        Some(KeyPair { chain, key })
    }
}

pub struct AdminPort<'a> {
    listener: TcpListener,
    address: SocketAddr,
    guard: Arc<Guard>,
    has_shared_token: bool,
    named_tokens: Option<NamedTokens<'a>>,
    certificate: Option<Certificate<'a>>,
}

struct NamedTokens<'a> {
    path: &'a Path,
    watch: Watch,
    reserved: Vec<Reserved>,
    /// The last valid version of the file.
    file: TokenFile,
}

struct Certificate<'a> {
    pair: KeyPair<'a>,
    watches: [Watch; 2],
    tls: Tls,
}

impl<'a> AdminPort<'a> {
    /// Binds the admin port. If no address is given and the default port is taken, any free port is
    /// used, because limiting must not fail over the dashboard's port.
    pub fn bind(options: &'a Options, proxies_token: &str) -> Result<AdminPort<'a>> {
        let token = token_in(TOKEN_VARIABLE)?;
        ensure!(
            token.as_deref() != Some(proxies_token),
            "{TOKEN_VARIABLE} must differ from LEVEE_TOKEN, which every proxy has"
        );
        let named_tokens = options.admin_tokens.as_deref().map(NamedTokens::load).transpose()?;
        let certificate = options.key_pair().map(Certificate::load).transpose()?;
        let listener = match options.admin {
            Some(address) => bind(address)?,
            None => {
                bind(DEFAULT_ADDRESS.parse()?).or_else(|_| bind((Ipv4Addr::LOCALHOST, 0).into()))?
            }
        };
        let address = listener.local_addr()?;
        let guard = guard(token.as_deref(), address);
        if let Some(named) = &named_tokens {
            guard.set_named_tokens(named.file.clone());
        }
        let has_shared_token = token.is_some();
        Ok(AdminPort { listener, address, guard, has_shared_token, named_tokens, certificate })
    }

    /// Generates an admin token if there is no other way in. It is saved in a private folder, to keep
    /// it out of the log. Call this before [`AdminPort::port`].
    pub fn ensure_token(&mut self, folder: &Path) -> Result<()> {
        if self.takes_tokens() {
            return Ok(());
        }
        let (token, file, page) =
            (random_token()?, folder.join("admin-token"), folder.join("dashboard.html"));
        std::fs::write(&file, &token)?;
        std::fs::write(
            &page,
            format!(r#"<meta http-equiv="refresh" content="0;url={}/#token={token}">"#, self.url()),
        )?;
        log::info!(
            "file://{} opens the dashboard. For commands, export {TOKEN_VARIABLE}=$(cat {})",
            page.display(),
            file.display()
        );
        self.guard = guard(Some(&token), self.address);
        self.has_shared_token = true;
        Ok(())
    }

    pub fn port(&self) -> Result<Port> {
        Ok(Port {
            listener: self.listener.try_clone()?,
            tls: self.certificate.as_ref().map(|certificate| certificate.tls.clone()),
            protocol: Protocol::Admin(Arc::clone(&self.guard)),
        })
    }

    pub fn announce(&self) {
        let url = self.url();
        if self.takes_tokens() {
            log::info!("the dashboard is at {url}");
        } else {
            log::info!(
                "metrics are at {url}/metrics; the dashboard needs {TOKEN_VARIABLE} or --admin-tokens"
            );
        }
    }

    /// Applies the tokens file and the certificate if they have been saved.
    pub fn follow_files(&mut self, running: &Running) {
        if let Some(named) = &mut self.named_tokens
            && named.watch.was_saved()
        {
            let applied = load_tokens(named.path, &named.reserved).map(|file| {
                self.guard.set_named_tokens(file.clone());
                let old = std::mem::replace(&mut named.file, file);
                crate::changes::of_tokens(&old, &named.file)
            });
            running.report_change(named.path, applied);
        }
        // If only one of the two files has been replaced so far, the pair is rejected, and is tried
        // again when the other changes.
        if let Some(Certificate { pair, watches, tls }) = &mut self.certificate
            && watches.each_mut().map(Watch::was_saved).contains(&true)
        {
            running.report(pair.chain, pair.load().map(|renewed| tls.renew(&renewed)));
        }
    }

    fn takes_tokens(&self) -> bool {
        self.has_shared_token || self.named_tokens.is_some()
    }

    fn url(&self) -> String {
        let scheme = if self.certificate.is_some() { "https" } else { "http" };
        format!("{scheme}://{}", self.address)
    }
}

fn guard(shared_token: Option<&str>, address: SocketAddr) -> Arc<Guard> {
    Arc::new(Guard::new(shared_token, address.ip().to_canonical().is_loopback()))
}

impl NamedTokens<'_> {
    fn load(path: &Path) -> Result<NamedTokens<'_>> {
        let mut reserved = Vec::new();
        for variable in [TOKEN_VARIABLE, "LEVEE_TOKEN", "LEVEE_PREVIOUS_TOKEN"] {
            if let Some(secret) = token_in(variable)? {
                reserved.push((variable, key_hash(secret.as_bytes())));
            }
        }
        let watch = Watch::new(path);
        Ok(NamedTokens { path, watch, file: load_tokens(path, &reserved)?, reserved })
    }
}

fn load_tokens(path: &Path, reserved: &[Reserved]) -> Result<TokenFile> {
    let (file, _) = load(path, TokenFile::MAX_BYTES, |bytes| TokenFile::parse(bytes, reserved))?;
    Ok(file)
}

impl Certificate<'_> {
    fn load(pair: KeyPair<'_>) -> Result<Certificate<'_>> {
        let watches = [pair.chain, pair.key].map(Watch::new);
        Ok(Certificate { pair, watches, tls: pair.load()? })
    }
}
