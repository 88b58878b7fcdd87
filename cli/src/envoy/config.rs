//! Generates Envoy's configuration from commented templates.

use std::path::{Path, PathBuf};

use levee::adapter::REPORT_VARIABLE;

use super::access_log::AccessLog;
use super::certificate;
use super::module::{Build, Module};
use super::origin::Origin;
use crate::endpoint::Endpoint;

pub struct Bootstrap<'a> {
    pub listen: Endpoint,
    /// The address of Envoy's admin interface, from [`tcp_address`] or [`pipe_address`].
    pub admin: String,
    /// Without an origin, Envoy responds to admitted requests itself.
    pub origin: Option<Origin<'a>>,
    /// The discovery file of the listener's certificate, if it serves TLS.
    pub certificate_file: Option<PathBuf>,
    pub access_log: Option<AccessLog<'a>>,
    pub limiter: Option<LimiterCluster<'a>>,
    /// The HTTP filter's config. It and the connection filter's come from [`Filter::inline`] or
    /// [`Filter::in_file`].
    pub filter: String,
    /// A whole entry of `http_filters` that goes before Levee's.
    pub earlier_filter: Option<String>,
    /// From [`Module::calls_filter`].
    pub calls_filter: Option<String>,
    pub connection_filter: Option<String>,
    /// From [`Module::listener_filters`].
    pub listener_filters: Option<String>,
    pub build: Build,
}

/// The two places in Envoy where the module can be loaded.
#[derive(Clone, Copy)]
pub enum Filter {
    Http,
    Connections,
}

pub struct LimiterCluster<'a> {
    pub name: &'a str,
    /// There must be at least one replica.
    pub replicas: &'a [Endpoint],
    /// Whether Envoy runs health checks on the replicas.
    pub is_checked: bool,
    /// If this is set, the limiter is reached over TLS, and its certificate must come from this
    /// authority.
    pub authority_file: Option<&'a Path>,
    pub speaks: Speaks,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Speaks {
    Levee,
    /// The RLS protocol, to `levee serve --rls`.
    LeveesRls,
    /// The RLS protocol, to a server that may have no `/healthz`.
    AnyRls,
}

impl Speaks {
    /// Returns the protocol that Levee's own filter speaks under this policy file.
    pub fn of(config: &levee::Config) -> Speaks {
        if config.central.speaks_rls { Speaks::AnyRls } else { Speaks::Levee }
    }
}

/// The environment variables that Envoy passes to the wasm module, besides `LEVEE_HOLDS_HEADERS`. The
/// native one reads Envoy's own.
#[derive(Clone, Copy)]
pub enum Environment {
    None,
    Token,
    /// The module also reports its traffic to the limiter, even if the policy file needs no limiter.
    TokenAndReports,
}

const TOKEN: &str = "\
# The secret for the limiter. Envoy must have it in its own environment.
host_env_keys: [LEVEE_TOKEN]";

const NATIVE_RUNTIME: &str = "\
# Without this, the native module's metrics would have another prefix in /stats/prometheus.
layered_runtime:
  layers:
    - name: levee
      static_layer: { envoy.reloadable_features.dynamic_modules_strip_custom_stat_prefix: true }";

pub const ROOM_FOR_CALLS: &str = "
  # A call that finds no room fails, and those to a frozen replica keep theirs for a while.
  circuit_breakers:
    thresholds: [{ max_connections: 100000, max_pending_requests: 100000, max_requests: 100000 }]";

const CONNECTION_FILTER: &str = "\
# Closes blocked and excess connections before any TLS handshake. Keep it first.
- name: $NAME
  $FILTER";

/// A network filter that does nothing, to keep the connection filter's place while no file needs it.
const STAND_IN_TYPE: &str =
    "type.googleapis.com/envoy.extensions.filters.network.set_filter_state.v3.Config";

const STAND_IN_ROUTE: &str = "\
# A stand-in for your origin. `levee export envoy --upstream HOST:PORT` writes a real route.
- match: { prefix: / }
  direct_response: { status: 200, body: { inline_string: \"hello from the origin\\n\" } }";

pub const HTTP2: &str = "
  typed_extension_protocol_options:
    envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
      \"@type\": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
      explicit_http_config: { http2_protocol_options: {} }";

const HEALTH_CHECKS: &str = "
  # A replica that is down, or cut off from its store, gets no calls unless all are.
  common_lb_config: { healthy_panic_threshold: { value: 1 } }
  health_checks:
    - timeout: 1s
      interval: 1s
      no_traffic_interval: 1s
      unhealthy_threshold: 2
      healthy_threshold: 1
      ";

impl Bootstrap<'_> {
    pub fn to_yaml(&self) -> String {
        let (routes, mut clusters, default_host) = match &self.origin {
            Some(origin) => (origin.routes(), origin.clusters(), origin.upstream.host_header()),
            None => (STAND_IN_ROUTE.into(), vec![], "localhost".into()),
        };
        let is_host_rewritten = self.origin.as_ref().is_some_and(|origin| origin.rewrites_host);
        let access_log = self.access_log.as_ref().map(|log| log.to_yaml(is_host_rewritten));
        let tls = self.certificate_file.as_deref().map(certificate::transport_socket);
        clusters.extend(self.limiter.as_ref().map(LimiterCluster::to_yaml));
        let clusters = match clusters.is_empty() {
            true => "clusters: []".into(),
            false => fill("clusters:\n  $ALL", &[("$ALL", &clusters.join("\n"))]),
        };
        let listen = tcp_address(&self.listen);
        let connection_filter = self.connection_filter.as_ref().map_or(String::new(), |filter| {
            fill(CONNECTION_FILTER, &[("$NAME", Filter::Connections.name()), ("$FILTER", filter)])
        });
        fill(
            include_str!("bootstrap.yaml"),
            &[
                ("$ADMIN", &self.admin),
                ("$RUNTIME", if self.build == Build::Native { NATIVE_RUNTIME } else { "" }),
                ("$LISTEN", &listen),
                ("$ACCEPT_FILTERS", self.listener_filters.as_deref().unwrap_or_default()),
                ("$CONNECTION_FILTER", &connection_filter),
                ("$CALLS_FILTER", self.calls_filter.as_deref().unwrap_or_default()),
                ("$EARLIER_FILTER", self.earlier_filter.as_deref().unwrap_or_default()),
                ("$FILTER", &self.filter),
                ("$DEFAULT_HOST", &string(default_host)),
                ("$ACCESS_LOG", &access_log.unwrap_or_default()),
                ("$ROUTES", &routes),
                ("$TLS", &tls.unwrap_or_default()),
                ("$CLUSTERS", &clusters),
            ],
        )
    }
}

impl LimiterCluster<'_> {
    fn to_yaml(&self) -> String {
        let check = match self.speaks {
            Speaks::Levee => "http_health_check: { host: levee, path: /healthz }",
            Speaks::LeveesRls => {
                "http_health_check: { host: levee, path: /healthz, codec_client_type: HTTP2 }"
            }
            Speaks::AnyRls => "tcp_health_check: {}",
        };
        let (protocol, options) = match self.speaks {
            Speaks::Levee => ("http/1.1", String::new()),
            // Until a server has announced its limit on streams, Envoy would open more than the server
            // accepts.
            _ => ("h2", HTTP2.replace("{}", "{ max_concurrent_streams: 100 }")),
        };
        let checks =
            if self.is_checked { format!("{HEALTH_CHECKS}{check}") } else { String::new() };
        let cluster =
            cluster(&string(self.name), self.replicas, &checks) + &options + ROOM_FOR_CALLS;
        match self.authority_file {
            Some(authority) => cluster + &upstream_tls(self.replicas, protocol, authority),
            None => cluster,
        }
    }
}

/// Returns the field that makes a cluster use TLS. The cluster accepts only a certificate that comes
/// from `authority` and names one of `servers`.
pub(super) fn upstream_tls(servers: &[Endpoint], protocol: &str, authority: &Path) -> String {
    let is_name = |host: &str| host.parse::<std::net::IpAddr>().is_err();
    let name = Some(&*servers[0].host).filter(|host| is_name(host)).unwrap_or_default();
    let names = servers.iter().map(|Endpoint { host, .. }| {
        format!(
            "{{ san_type: {}, matcher: {{ exact: \"{host}\" }} }}",
            if is_name(host) { "DNS" } else { "IP_ADDRESS" }
        )
    });
    let names = names.collect::<Vec<_>>().join(", ");
    format!(
        "
  transport_socket:
    name: envoy.transport_sockets.tls
    typed_config:
      \"@type\": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
      sni: \"{name}\"
      common_tls_context:
        alpn_protocols: [{protocol}]
        tls_params: {{ tls_maximum_protocol_version: TLSv1_3 }}
        validation_context:
          trusted_ca: {{ filename: {} }}
          match_typed_subject_alt_names: [{names}]",
        string(authority)
    )
}

impl Filter {
    pub fn name(self) -> &'static str {
        match self {
            Filter::Http => "levee",
            Filter::Connections => "levee-connections",
        }
    }

    /// The native module needs a network filter only to see connections end.
    pub fn is_used(self, config: &levee::Config, build: Build) -> bool {
        match (self, build) {
            (Filter::Http, _) => true,
            (Filter::Connections, Build::Wasm) => config.uses_connection_filter(),
            (Filter::Connections, Build::Native) => config.connections.concurrent.is_some(),
        }
    }

    fn type_url(self, build: Build) -> String {
        let name = match (self, build) {
            (Filter::Http, Build::Wasm) => "http.wasm.v3.Wasm",
            (Filter::Http, Build::Native) => "http.dynamic_modules.v3.DynamicModuleFilter",
            (Filter::Connections, Build::Wasm) => "network.wasm.v3.Wasm",
            (Filter::Connections, Build::Native) => {
                "network.dynamic_modules.v3.DynamicModuleNetworkFilter"
            }
        };
        format!("type.googleapis.com/envoy.extensions.filters.{name}")
    }

    /// Returns the filter's config with `policy` inline. Its lines are kept as they are, so that errors
    /// in Envoy's log give the file's own line numbers.
    pub fn inline(self, module: &Module, policy: &str, environment: Environment) -> String {
        // YAML takes a block's indentation from its first line, and reads a lone CR as a line break.
        let policy = policy.replace('\r', "");
        let (blank, rest) = policy.split_at(policy.len() - policy.trim_start().len());
        let policy = blank.replace([' ', '\t'], "") + rest;
        if module.build == Build::Native {
            let policy = matches!(self, Filter::Http).then_some(&*policy);
            return module.native_filter(&self.type_url(Build::Native), policy);
        }
        let (token, report) = match environment {
            Environment::None => ("", String::new()),
            Environment::Token => (TOKEN, String::new()),
            Environment::TokenAndReports => (TOKEN, format!(r#"{REPORT_VARIABLE}: "1""#)),
        };
        let module_and_file = fill(
            include_str!("module.yaml"),
            &[
                ("$TOKEN", token),
                ("$REPORT", &report),
                ("$MODULE", &string(&module.path)),
                ("$POLICY", &policy),
            ],
        );
        let template = match self {
            Filter::Http => include_str!("filter.yaml"),
            Filter::Connections => include_str!("connections.yaml"),
        };
        fill(template, &[("$MODULE_AND_FILE", &module_and_file)])
    }

    /// Returns the config of a filter that Envoy reloads whenever a [`Filter::discovery_file`] is
    /// renamed onto `path`.
    pub fn in_file(self, path: &Path, build: Build) -> String {
        let source =
            format!("config_source: {{ path_config_source: {{ path: {} }} }}", string(path));
        let types = match self {
            Filter::Http => self.type_url(build),
            Filter::Connections => format!("{}, {STAND_IN_TYPE}", self.type_url(build)),
        };
        format!("config_discovery:\n  {source}\n  type_urls: [{types}]")
    }

    /// Returns a discovery file for `filter`, which comes from [`Filter::inline`]. With `None` it holds
    /// a filter that does nothing.
    pub fn discovery_file(self, filter: Option<String>) -> String {
        let filter =
            filter.unwrap_or_else(|| format!("typed_config: {{ \"@type\": {STAND_IN_TYPE} }}"));
        let resource = "resources:\n  - \"@type\": type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig\n    name: $NAME\n    $FILTER";
        fill(resource, &[("$NAME", self.name()), ("$FILTER", &filter)])
    }
}

pub fn tcp_address(endpoint: &Endpoint) -> String {
    // Without `ipv4_compat`, a listener on `[::]` would serve no IPv4 client.
    let dual_stack = if endpoint.host == "::" { ", ipv4_compat: true" } else { "" };
    format!(
        "{{ socket_address: {{ address: \"{}\", port_value: {}{dual_stack} }} }}",
        endpoint.host, endpoint.port
    )
}

pub fn pipe_address(path: &Path) -> String {
    format!("{{ pipe: {{ path: {} }} }}", string(path))
}

pub(super) fn cluster(name: &str, servers: &[Endpoint], options: &str) -> String {
    let endpoint =
        |server| format!("\n          - endpoint:\n              address: {}", tcp_address(server));
    format!(
        "- name: {name}
  type: STRICT_DNS
  dns_lookup_family: V4_PREFERRED{options}
  load_assignment:
    cluster_name: {name}
    endpoints:
      - lb_endpoints:{}",
        servers.iter().map(endpoint).collect::<String>()
    )
}

/// Quotes text for YAML. It uses JSON's quoting, which is also valid YAML.
pub(super) fn string(text: impl AsRef<Path>) -> String {
    serde_json::Value::from(text.as_ref().to_string_lossy()).to_string()
}

/// Replaces the placeholders in a template, and indents all of a value's lines like its first. An empty
/// value drops the placeholder's line. Values are not searched for placeholders, because they may be the
/// user's text.
pub(super) fn fill(template: &str, values: &[(&str, &str)]) -> String {
    let mut filled = String::new();
    for line in template.lines() {
        match values.iter().find_map(|(name, value)| Some((line.split_once(name)?, value))) {
            Some((_, &"")) => continue,
            Some(((before, after), value)) => {
                let line_break = format!("\n{}", " ".repeat(before.len()));
                filled.extend([before, &value.trim_end().replace('\n', &line_break), after]);
            }
            None => filled.push_str(line),
        }
        filled.push('\n');
    }
    filled
}
