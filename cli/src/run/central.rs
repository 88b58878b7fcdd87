//! The limiter that `levee run` points Envoy at: its own, or one that runs elsewhere.

use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;

use anyhow::Result;
use levee::Config;
use levee::config::Share;
use levee_central::server::{Port, Protocol};

use crate::admin::port::{self, AdminPort};
use crate::endpoint::{Endpoint, bind};
use crate::limiter::{self, Options, Running};

pub struct Central<'a> {
    options: &'a Options,
    policy_file: &'a Path,
    pub address: Endpoint,
    pub token: String,
    pub speaks_rls: bool,
    /// The limiter's ports, or `None` if it runs elsewhere.
    ports: Option<(TcpListener, AdminPort<'a>)>,
    pub running: Option<Running>,
    /// Until a policy file needs the store, the limiter only takes reports, and creates no folder.
    has_store: bool,
}

impl<'a> Central<'a> {
    pub fn new(
        options: &'a Options,
        admin_port: &'a port::Options,
        policy_file: &'a Path,
        elsewhere: Option<&Endpoint>,
        speaks_rls: bool,
    ) -> Result<Central<'a>> {
        let (address, token, ports) = match elsewhere {
            // A third-party RLS server may need no token, so a missing one is not an error.
            Some(address) if speaks_rls && std::env::var_os("LEVEE_TOKEN").is_none() => {
                (address.clone(), limiter::random_token()?, None)
            }
            Some(address) => (address.clone(), limiter::token_from_environment()?, None),
            None => {
                let (listener, token) =
                    (bind((Ipv4Addr::LOCALHOST, 0).into())?, limiter::random_token()?);
                let admin = AdminPort::bind(admin_port, &token)?;
                (listener.local_addr()?.into(), token, Some((listener, admin)))
            }
        };
        Ok(Central {
            options,
            policy_file,
            address,
            token,
            speaks_rls,
            ports,
            running: None,
            has_store: false,
        })
    }

    /// Starts the limiter, unless it runs elsewhere. `folder` must be private, because the admin token
    /// is saved there.
    pub fn start(&mut self, config: &Config, folder: &Path) -> Result<()> {
        if let Some((_, admin)) = &mut self.ports {
            admin.ensure_token(folder)?;
            admin.announce();
        }
        self.apply(config)
    }

    /// Applies the files that only the limiter reads, if they have been saved.
    pub fn follow_files(&mut self) {
        if let (Some(running), Some((_, admin))) = (&mut self.running, &mut self.ports) {
            running.follow_keys();
            admin.follow_files(running);
        }
    }

    pub fn apply(&mut self, config: &Config) -> Result<()> {
        let Some((listener, admin)) = &self.ports else { return Ok(()) };
        if let Some(running) =
            self.running.as_ref().filter(|_| self.has_store || !config.needs_limiter())
        {
            return running.reload(config.clone());
        }
        let options = match config.needs_limiter() {
            true => self.options.clone(),
            false => Options { keys: None, store: Some("memory".into()), ..self.options.clone() },
        };
        let protocol =
            if self.speaks_rls { Protocol::Rls { is_open: false } } else { Protocol::Levee };
        let ports =
            vec![Port { listener: listener.try_clone()?, tls: None, protocol }, admin.port()?];
        let started = Running::start(
            &options,
            self.policy_file,
            config.clone(),
            ports,
            &self.token,
            None,
            Share::ALL,
        )?;
        self.has_store = config.needs_limiter();
        self.running.replace(started).map_or(Ok(()), Running::stop)
    }
}
