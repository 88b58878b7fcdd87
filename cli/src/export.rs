//! `levee export`

use std::io::IsTerminal;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use levee_central::rls::entries;

use crate::endpoint::{Endpoint, listen_address};
use crate::envoy::config::{self, Bootstrap, Environment, Filter, LimiterCluster, Speaks};
use crate::envoy::ratelimit;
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
    /// A whole Envoy config, with the policy file inline
    Envoy(Box<EnvoyArguments>),
    /// Manifests that put Levee on an Istio ingress gateway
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
    /// The origin; without one, Envoy answers admitted requests itself
    #[arg(long, value_name = "HOST:PORT")]
    upstream: Option<Endpoint>,
    /// Where Envoy takes requests
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:10000", value_parser = listen_address)]
    listen: SocketAddr,
    /// Where Envoy serves its admin interface and counters
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9901", value_parser = listen_address)]
    envoy_admin: SocketAddr,
    /// Where `levee serve` or your own rate-limit server listens, if the policy file needs one. Repeat it for replicas
    #[arg(long, value_name = "HOST:PORT", default_value = crate::serve::DEFAULT_ADDRESS)]
    limiter: Vec<Endpoint>,
    /// Use Envoy's own ratelimit filter in place of the module, with `levee serve --rls` at this address
    #[arg(long, value_name = "HOST:PORT", conflicts_with_all = ["limiter", "module"])]
    rls: Vec<Endpoint>,
    /// Reach the --rls address without TLS, because a service mesh encrypts the calls
    #[arg(long, requires = "rls")]
    rls_behind_mesh: bool,
    /// Reach the limiter over TLS, and trust this PEM certificate authority
    #[arg(long, value_name = "FILE")]
    limiter_ca: Option<PathBuf>,
    /// Where Envoy will find the module that `levee export module` writes
    #[arg(long, value_name = "FILE", default_value = "levee.wasm")]
    module: PathBuf,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let inputs: Vec<&PathBuf> = match &arguments.what {
        What::Envoy(envoy) => {
            [&envoy.config, &envoy.module].into_iter().chain(&envoy.limiter_ca).collect()
        }
        What::Istio(cluster) | What::EnvoyGateway(cluster) => vec![&cluster.config],
        What::Limits { config } => vec![config],
        What::Module | What::Completions { .. } | What::Schema { .. } => Vec::new(),
    };
    ensure_spared(arguments.output.as_ref(), inputs)?;
    let bytes: Vec<u8> = match &arguments.what {
        What::Module if arguments.output.is_none() && std::io::stdout().is_terminal() => {
            bail!("the module is not text; add --output levee.wasm")
        }
        What::Module => levee_host_test::MODULE.into(),
        What::Envoy(envoy) => envoy_config(envoy)?.into(),
        What::Istio(cluster) => kubernetes::istio(cluster)?.into(),
        What::EnvoyGateway(cluster) => kubernetes::envoy_gateway(cluster)?.into(),
        What::Limits { config } => {
            crate::limits_table::to_markdown(&PolicyFile::load(config)?.config).into()
        }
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

fn envoy_config(arguments: &EnvoyArguments) -> Result<String> {
    let file = PolicyFile::load(&arguments.config)?;
    let (config, rls) = (&file.config, Some(&arguments.rls).filter(|servers| !servers.is_empty()));
    let inline = |filter: Filter| {
        filter.inline(
            &arguments.module,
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
    let limiter = config.has_limiter().then(|| LimiterCluster {
        name: &config.central.cluster,
        is_checked: true,
        replicas: rls.unwrap_or(&arguments.limiter),
        authority_file: arguments.limiter_ca.as_deref(),
        speaks: if rls.is_some() { Speaks::LeveesRls } else { Speaks::of(config) },
    });
    let bootstrap = Bootstrap {
        listen: arguments.listen.into(),
        admin: config::tcp_address(&arguments.envoy_admin.into()),
        upstream: arguments.upstream.as_ref(),
        filter: if rls.is_some() { ratelimit::filter(config) } else { inline(Filter::Http) },
        connection_filter: (rls.is_none() && config.uses_connection_filter())
            .then(|| inline(Filter::Connections)),
        limiter,
    };
    Ok(bootstrap.to_yaml())
}
