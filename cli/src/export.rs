//! `levee export`: writes a module, a proxy's config, a table of limits, usage, a JSON Schema or
//! shell completions.

use std::io::IsTerminal;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf, absolute};
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use levee_central::rls::entries;

use crate::apply::Exported;
use crate::endpoint::{Endpoint, Upstream, listen_address};
use crate::envoy::access_log::AccessLog;
use crate::envoy::config::{self, Bootstrap, Environment, Filter, LimiterCluster, Speaks};
use crate::envoy::discovery::{self, Discovery};
use crate::envoy::module::{self, Build, Module};
use crate::envoy::{self, ratelimit};
use crate::input_file::PolicyFile;
use crate::kubernetes;
use crate::output::{ensure_spared, write_to};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    what: What,
    /// Write to this file instead of standard output
    #[arg(long, short, global = true, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum What {
    /// levee.wasm, the filter
    Module,
    /// liblevee.so, the same filter as a native module for Envoy 1.40 and later
    Native,
    /// A whole Envoy config, with the policy file inline
    Envoy(Box<EnvoyArguments>),
    /// Manifests that put Levee on an Istio ingress gateway
    #[command(mut_arg("native", |arg| arg.hide(true)))]
    Istio(Box<kubernetes::Arguments>),
    /// Manifests that put Levee on a Gateway of Envoy Gateway
    #[command(mut_arg("selector", |arg| arg.hide(true)))]
    #[command(mut_arg("gateway", |arg| arg.required(true)))]
    EnvoyGateway(Box<kubernetes::Arguments>),
    /// A Markdown table of each plan's limits, for API docs
    Limits {
        /// The policy file
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
    },
    /// What each account used in the periods that began in one month, from a running limiter
    Usage(crate::admin::export::Arguments),
    /// A script that completes `levee` in a shell
    Completions { shell: clap_complete::Shell },
    /// A JSON Schema, for editors
    Schema {
        /// The kind of file that it describes
        #[arg(value_name = "KIND", default_value = "policy")]
        of: Described,
    },
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Described {
    Policy,
    Scenario,
}

#[derive(clap::Args)]
struct EnvoyArguments {
    /// The policy file
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// The origin: HOST:PORT, or https://HOST[:PORT]. Without one, Envoy answers admitted requests itself
    #[arg(long, value_name = "HOST:PORT|URL")]
    upstream: Option<Upstream>,
    #[command(flatten)]
    proxy: envoy::Options,
    /// Keep the policy file in this folder, where `levee apply` replaces it while Envoy runs
    #[arg(long, value_name = "DIR", conflicts_with = "rls")]
    reload_dir: Option<PathBuf>,
    /// Where Envoy takes requests
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:10000", value_parser = listen_address)]
    listen: SocketAddr,
    /// Where Envoy serves its admin interface and counters
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9901", value_parser = listen_address)]
    envoy_admin: SocketAddr,
    /// Where `levee serve` or your own rate-limit server listens, if the policy file needs one. Repeat it for replicas [default: 127.0.0.1:7450]
    #[arg(long, value_name = "HOST:PORT")]
    limiter: Vec<Endpoint>,
    /// Use Envoy's own ratelimit filter in place of the module, with `levee serve --rls` at this address
    #[arg(long, value_name = "HOST:PORT", conflicts_with_all = ["limiter", "module", "native"])]
    rls: Vec<Endpoint>,
    /// Reach the --rls address without TLS, because a service mesh encrypts the calls
    #[arg(long, requires = "rls")]
    rls_behind_mesh: bool,
    /// Reach the limiter over TLS, and trust this PEM certificate authority
    #[arg(long, value_name = "FILE")]
    limiter_ca: Option<PathBuf>,
    /// Where Envoy will find the module that `levee export module` or `levee export native` writes. A relative path is left for Envoy to resolve, unless --reload-dir, --tls-cert, --upstream-ca or --access-log ties the config to this machine [default: levee.wasm, or liblevee.so]
    #[arg(long, value_name = "FILE")]
    module: Option<PathBuf>,
}

impl EnvoyArguments {
    fn module_path(&self) -> PathBuf {
        self.module.clone().unwrap_or_else(|| self.proxy.build().file_name().into())
    }

    /// A config that names this machine's files has only absolute paths, so that Envoy can start in
    /// any folder. Any other config may be meant for a container, and keeps its paths as given.
    fn path_for_envoy(&self, path: &Path) -> Result<PathBuf> {
        let is_for_this_machine = self.reload_dir.is_some()
            || self.proxy.access_log.is_some()
            || self.proxy.inputs().next().is_some();
        Ok(if is_for_this_machine { absolute(path)? } else { path.into() })
    }
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let module;
    let inputs: Vec<&PathBuf> = match &arguments.what {
        What::Envoy(envoy) => {
            module = envoy.module_path();
            let files = [&envoy.config, &module].into_iter().chain(&envoy.limiter_ca);
            files.chain(envoy.proxy.inputs()).collect()
        }
        What::Istio(cluster) | What::EnvoyGateway(cluster) => vec![&cluster.config],
        What::Limits { config } => vec![config],
        What::Module
        | What::Native
        | What::Usage(_)
        | What::Completions { .. }
        | What::Schema { .. } => Vec::new(),
    };
    ensure_spared(arguments.output.as_ref(), inputs)?;
    let bytes: Vec<u8> = match &arguments.what {
        What::Module => return write_module(Build::Wasm, arguments.output.as_deref()),
        What::Native => return write_module(Build::Native, arguments.output.as_deref()),
        What::Envoy(envoy) => envoy_config(envoy, arguments.output.as_deref())?.into(),
        What::Istio(cluster) => kubernetes::istio(cluster)?.into(),
        What::EnvoyGateway(cluster) => kubernetes::envoy_gateway(cluster)?.into(),
        What::Limits { config } => {
            crate::limits_table::to_markdown(&PolicyFile::load(config)?.config).into()
        }
        What::Usage(usage) => return crate::admin::export::run(usage, arguments.output.as_deref()),
        What::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(
                *shell,
                &mut <crate::Command as clap::CommandFactory>::command(),
                "levee",
                &mut script,
            );
            script
        }
        What::Schema { of: Described::Policy } => {
            include_str!("../schema/policy.schema.json").into()
        }
        What::Schema { of: Described::Scenario } => {
            include_str!("../schema/scenario.schema.json").into()
        }
    };
    write_to(arguments.output.as_deref(), &bytes).map(|()| ExitCode::SUCCESS)
}

fn write_module(build: Build, output: Option<&Path>) -> Result<ExitCode> {
    match output {
        None if std::io::stdout().is_terminal() => {
            bail!("the module is not text; add --output {}", build.file_name())
        }
        // Writing into a library that an Envoy has loaded would crash that Envoy.
        Some(path) if path.is_file() => discovery::replace(&path.canonicalize()?, build.bytes())?,
        _ => write_to(output, build.bytes())?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Returns Envoy's config, and writes the discovery files that it names.
fn envoy_config(arguments: &EnvoyArguments, output: Option<&Path>) -> Result<String> {
    let file = PolicyFile::load(&arguments.config)?;
    let (config, rls) = (&file.config, Some(&arguments.rls).filter(|servers| !servers.is_empty()));
    let build = arguments.proxy.build();
    let module = Module { build, path: arguments.path_for_envoy(&arguments.module_path())? };
    let limiter_ca = arguments.limiter_ca.as_deref().map(|path| arguments.path_for_envoy(path));
    let limiter_ca = limiter_ca.transpose()?;
    let inline = |filter: Filter| {
        filter.inline(
            &module,
            &file.text,
            if config.has_limiter() { Environment::Token } else { Environment::None },
        )
    };
    if rls.is_some() {
        ensure!(
            arguments.upstream.is_some(),
            "--rls needs --upstream, as Envoy's ratelimit filter skips a direct answer"
        );
        let is_local = |server: &Endpoint| {
            server.host == "localhost"
                || server.host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
        };
        let is_exposed = !arguments.rls.iter().all(is_local)
            && arguments.limiter_ca.is_none()
            && !arguments.rls_behind_mesh;
        ensure!(
            !is_exposed,
            "Envoy's own filter sends API keys and URLs as they are; add --limiter-ca for TLS, or --rls-behind-mesh if the network is encrypted"
        );
        entries::shortfalls(config).iter().for_each(|line| log::warn!("{line}"));
        ensure!(
            config.policies.iter().any(|policy| entries::obstacle(policy).is_none()),
            "RLS can carry none of the policies"
        );
    }
    let usual_limiter = [crate::serve::DEFAULT_ADDRESS.parse().map_err(anyhow::Error::msg)?];
    let is_limiter_given = !arguments.limiter.is_empty();
    let replicas = if is_limiter_given { &arguments.limiter[..] } else { &usual_limiter };
    // A file that is applied later may need the limiter, though this one does not.
    let has_limiter = config.has_limiter() || (is_limiter_given && arguments.reload_dir.is_some());
    let limiter = has_limiter.then(|| LimiterCluster {
        name: &config.central.cluster,
        is_checked: true,
        replicas: rls.map_or(replicas, Vec::as_slice),
        authority_file: limiter_ca.as_deref(),
        speaks: if rls.is_some() { Speaks::LeveesRls } else { Speaks::of(config) },
    });
    let origin = arguments.upstream.as_ref().map(|upstream| arguments.proxy.origin(upstream));
    let origin = origin.transpose()?;
    let key_pair = arguments.proxy.key_pair();
    if let Some(pair) = key_pair {
        pair.check()?;
    }

    let discovery = Discovery::in_folder(&discovery_folder(arguments, output))?;
    let (filter, connection_filter) = if rls.is_some() {
        (ratelimit::filter(config), None)
    } else if let Some(folder) = &arguments.reload_dir {
        Exported::create(folder, &file, &module, has_limiter)?;
        let in_file = |filter: Filter| filter.in_file(&discovery.filter_file(filter), build);
        (in_file(Filter::Http), Some(in_file(Filter::Connections)))
    } else {
        let has_connections = Filter::Connections.is_used(config, build);
        (inline(Filter::Http), has_connections.then(|| inline(Filter::Connections)))
    };
    if let Some(pair) = key_pair {
        let path = discovery.certificate_file();
        discovery::replace(&path, &pair.discovery_file_with_paths()?)?;
        log::info!("wrote {}, which Envoy needs too", path.display());
    }
    let access_log = arguments.proxy.access_log.as_deref().map(absolute).transpose()?;
    let access_log = access_log.as_deref();
    // The folder may be one that only Envoy's container has, so a failure does not stop the export.
    if let Some(folder) = access_log.and_then(Path::parent)
        && let Err(error) = std::fs::create_dir_all(folder)
    {
        log::warn!("cannot create {}, which Envoy needs for its log: {error}", folder.display());
    }
    // A file that is applied later may need what this one does not.
    let may_change = arguments.reload_dir.is_some();
    let earlier_filter = match rls {
        Some(_) => ratelimit::forgery_remover(config),
        None => module.facts_filter().filter(|_| may_change || module::needs_facts(config)),
    };
    let closes_connections = may_change || config.uses_connection_filter();
    let bootstrap = Bootstrap {
        listen: arguments.listen.into(),
        admin: config::tcp_address(&arguments.envoy_admin.into()),
        origin,
        certificate_file: key_pair.map(|_| discovery.certificate_file()),
        access_log: access_log.map(|file| AccessLog { file, client_ip: &config.client_ip }),
        filter,
        earlier_filter,
        calls_filter: module.calls_filter().filter(|_| may_change && has_limiter),
        connection_filter,
        listener_filters: module.listener_filters().filter(|_| closes_connections),
        build,
        limiter,
    };
    Ok(bootstrap.to_yaml())
}

/// Returns the folder for discovery files: `--reload-dir`, or else the config's own folder, or else the
/// current one.
fn discovery_folder(arguments: &EnvoyArguments, output: Option<&Path>) -> PathBuf {
    let folder = arguments.reload_dir.as_deref().or(output.and_then(Path::parent));
    Path::new(".").join(folder.unwrap_or(Path::new("")))
}
