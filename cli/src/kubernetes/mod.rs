//! `levee export istio` and `levee export envoy-gateway`, which write Kubernetes manifests.
//!
//! The policy goes into the manifests unchanged, because the proxies' copy must match the limiter's.

mod names;

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use levee::Config;
use levee::config::Action;
use levee::request::client_ip::ClientIp;
use minijinja::{Environment, context};
use names::{Image, image, label, name, namespace};
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use crate::endpoint::Endpoint;
use crate::envoy::config::{HTTP2, ROOM_FOR_CALLS, tcp_address};
use crate::envoy::module::{self, Build};
use crate::input_file::PolicyFile;
use crate::terminal::printable_json;

/// A plain `kubectl apply` copies each resource into an annotation, and annotations are limited to 256
/// KiB. Half of that leaves room for the rest of the resource, and for the characters that kubectl
/// escapes.
const MAX_CLIENT_SIDE_BYTES: usize = 128 << 10;
/// By default etcd accepts 1.5 MiB for an object, and that must also hold the API server's own fields.
const MAX_POLICY_BYTES: usize = 1 << 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// The policy file
    #[arg(long, value_name = "FILE")]
    pub config: PathBuf,
    /// Where you have pushed the module's image, such as registry.example.com/levee-module:0.2.0
    #[arg(long, value_name = "URL", value_parser = image)]
    image: Image,
    /// Use the native module, which needs Envoy Gateway 1.8 with Envoy 1.40. --image then names its image, or an https:// URL of liblevee.so
    #[arg(long)]
    native: bool,
    /// The Gateway to protect
    #[arg(long, value_name = "NAME", value_parser = name)]
    gateway: Option<String>,
    /// For Istio without the Gateway API: a label of the gateway's pods, such as istio=ingressgateway
    #[arg(long, value_name = "KEY=VALUE", value_parser = label, conflicts_with = "gateway")]
    selector: Option<(String, String)>,
    /// Starts the name of each resource [default: levee- and the gateway's name]
    #[arg(long, value_name = "NAME", value_parser = name)]
    name: Option<String>,
    /// The gateway's namespace
    #[arg(long, value_name = "NAME", default_value = "default", value_parser = namespace)]
    namespace: String,
    /// Where `levee serve` listens, if the policy file needs it
    #[arg(long, value_name = "HOST:PORT", default_value = "levee.levee.svc.cluster.local:7450")]
    limiter: Endpoint,
    /// The Secret to pull the image with
    #[arg(long, value_name = "NAME", value_parser = name)]
    pull_secret: Option<String>,
    /// The load balancer names clients with the PROXY protocol
    #[arg(long)]
    proxy_protocol: bool,
    /// So many HTTP load balancers each add to X-Forwarded-For. Prefer client_ip.trusted_proxies
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..))]
    trusted_hops: Option<u8>,
}

pub fn istio(arguments: &Arguments) -> Result<String> {
    let file = PolicyFile::load(&arguments.config)?;
    let config = &file.config;
    ensure!(!arguments.native, "Istio has no resource for a native module; leave out --native");
    let of_gateway = arguments
        .gateway
        .clone()
        .map(|name| ("gateway.networking.k8s.io/gateway-name".into(), name));
    let label = arguments
        .selector
        .clone()
        .or(of_gateway)
        .context("name the gateway with --gateway or --selector")?;
    let can_close = config.table_name.is_some() || config.closing_policies().next().is_none();
    const ADD_NAME: &str = r#"Istio names each plugin differently, so the connection filter would not find the blocks. Add "table": {"name": "levee"} to the policy file"#;
    let has_connections = config.connections.is_set();
    ensure!(can_close || !has_connections, ADD_NAME);
    if !can_close {
        log::warn!("blocked clients get 429, and their connections are not closed. {ADD_NAME}");
    }
    // Istio can be set to ignore a selector on a Gateway's pods, but it never ignores a reference to the
    // Gateway.
    let target =
        json!({"group": "gateway.networking.k8s.io", "kind": "Gateway", "name": arguments.gateway});
    let own = context! {
        service_label => format!("{}={}", label.0, label.1),
        labels => json!({ label.0: label.1 }).to_string(),
        target_refs => json!([target]).to_string(),
        connections => can_close && config.uses_connection_filter(),
    };
    arguments.render(include_str!("istio.yaml.j2"), &file, own)
}

pub fn envoy_gateway(arguments: &Arguments) -> Result<String> {
    let file = PolicyFile::load(&arguments.config)?;
    let config = &file.config;
    ensure!(arguments.gateway.is_some(), "name the Gateway with --gateway");
    ensure!(
        !is_of_mesh(&file),
        "only Istio has clusters named outbound|...; remove central.cluster"
    );
    let (image, kind) = (&arguments.image, if arguments.native { "native" } else { "wasm" });
    let is_download = arguments.native && image.url().starts_with("https://");
    ensure!(
        image.reference().is_some() || is_download,
        "for Envoy Gateway, --image must name an image in a registry"
    );
    let has_connections = config.connections.is_set();
    ensure!(
        !has_connections,
        "Envoy Gateway loads no {kind} network filter; remove connections from the policy file"
    );
    ensure!(
        !(arguments.native && module::needs_facts(config)),
        "in Envoy Gateway the native module can see no JWT and no client certificate; leave out --native"
    );
    if config.uses_connection_filter() {
        log::warn!(
            "Envoy Gateway loads no {kind} network filter, so blocked clients get 429, and their connections are not closed"
        );
    }
    let own = context! {
        native => arguments.native,
        reference => image.reference().map(|reference| Value::from(reference).to_string()),
        sha256 => is_download.then(|| hex::encode(Sha256::digest(Build::Native.bytes()))),
    };
    arguments.render(include_str!("envoy-gateway.yaml.j2"), &file, own)
}

/// Neither `WasmPlugin` nor `EnvoyExtensionPolicy` can set `allow_on_headers_stop_iteration`, so the module
/// would reject such a file, and the gateway would then limit nothing.
fn reject_tags_from_bodies(config: &Config) -> Result<()> {
    for policy in config.policies.iter().filter(|policy| policy.has_overage()) {
        if let Some(field) = policy.field_reading_body() {
            bail!(
                r#"the policy {} has "overage", and its "{field}" reads the body. This gateway cannot set Envoy's allow_on_headers_stop_iteration, so the headers leave before they can be marked; remove "overage""#,
                policy.name
            );
        }
    }
    for policy in config.policies.iter().filter(|policy| policy.action == Action::Tag) {
        if let Some(field) = policy.field_reading_body() {
            bail!(
                r#"the policy {} has "action": "tag", and its "{field}" reads the body. This gateway cannot set Envoy's allow_on_headers_stop_iteration, so the headers leave before the body is read; remove "action", or use "mode": "shadow""#,
                policy.name
            );
        }
    }
    Ok(())
}

fn is_of_mesh(file: &PolicyFile) -> bool {
    file.config.central.cluster.starts_with("outbound|")
}

impl Arguments {
    fn render(&self, template: &str, file: &PolicyFile, own: minijinja::Value) -> Result<String> {
        if !self.native {
            reject_tags_from_bodies(&file.config)?;
        }
        let (config, trusts_host) =
            (&file.config, matches!(file.config.client_ip, ClientIp::TrustHost));
        ensure!(
            trusts_host || self.trusted_hops.is_none(),
            r#"with --trusted-hops the policy file needs "client_ip": {{"trust_proxy_address": true}}, or all clients would share one counter"#
        );
        if trusts_host && self.trusted_hops.is_none() {
            log::warn!(
                "trust_proxy_address is right only if the gateway finds the client already; otherwise add --trusted-hops"
            );
        }
        let mut topology = Map::new();
        topology.extend(self.proxy_protocol.then(|| ("proxyProtocol".into(), json!({}))));
        topology.extend(self.trusted_hops.map(|hops| ("numTrustedProxies".into(), hops.into())));
        // JSON is valid YAML, except for some escapes and raw characters that kubectl rejects or alters.
        let policy: Value = serde_json::from_str(&file.text)?;
        let policy_bytes = policy.to_string().len();
        ensure!(
            policy_bytes <= MAX_POLICY_BYTES,
            "the policy file takes {policy_bytes} bytes without its spaces, and a Kubernetes resource has room for 1 MiB"
        );
        let is_large = policy_bytes > MAX_CLIENT_SIDE_BYTES;
        let policy = serde_json::to_string_pretty(&policy)?;
        let quoted = |text: &str| printable_json(&Value::from(text).to_string());
        let target = self.gateway.as_ref().or(self.selector.as_ref().map(|(_, value)| value));
        let derived = format!("levee-{}", target.map_or("", String::as_str))
            .to_lowercase()
            .replace(['_', '/'], "-");
        let stem = self.name.as_ref().unwrap_or(&derived);
        ensure!(
            name(&format!("{stem}-connections")).is_ok(),
            "{stem} cannot start the name of a resource; give a --name of up to 241 characters"
        );
        let values = context! {
            name => stem,
            apply => if is_large { "kubectl apply --server-side -f" } else { "kubectl apply -f" },
            policy => policy.split('\n').map(printable_json).collect::<Vec<_>>().join("\n"),
            image => quoted(self.image.url()),
            gateway => self.gateway,
            selector => self.selector.as_ref().map(|(key, value)| format!("{key}={value}")),
            namespace => self.namespace,
            pull_secret => self.pull_secret,
            limiter => config.has_limiter().then(|| tcp_address(&self.limiter)),
            cluster => quoted(&config.central.cluster),
            own_cluster => config.has_limiter() && !is_of_mesh(file),
            room_for_calls => ROOM_FOR_CALLS.trim_start(),
            http2 => config.central.speaks_rls.then(|| HTTP2.trim_start()),
            topology => (!topology.is_empty()).then(|| Value::from(topology).to_string()),
            proxy_protocol => self.proxy_protocol,
            hops => self.trusted_hops,
            ..own
        };
        let mut templates = Environment::new();
        templates.set_trim_blocks(true);
        templates.set_keep_trailing_newline(true);
        Ok(templates.render_str(template, values)?)
    }
}
