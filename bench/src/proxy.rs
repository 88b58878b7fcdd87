//! One Envoy, with a listener for each filter under test.

use std::net::SocketAddr;
use std::path::Path;

use levee_test_support::{Envoy, Origin, free_address};
use serde_json::{Value, json};

use crate::machine;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Module {
    Wasm,
    Native,
}

impl Module {
    pub const BOTH: [Module; 2] = [Module::Wasm, Module::Native];

    /// A filter that tells clients apart by X-Forwarded-For.
    pub fn filter(self, name: &str, file: Value) -> Option<Value> {
        match self {
            Module::Wasm => levee(name, file),
            Module::Native => native(name, file),
        }
    }
}

pub struct Proxy {
    pub envoy: Envoy,
    /// In the order of the filters.
    pub listeners: Vec<SocketAddr>,
    _origin: Origin,
}

impl Proxy {
    /// `None` is a bare listener, and an array is several filters. `clusters` are those that the filters call.
    pub fn start(filters: &[Option<Value>], clusters: Vec<Value>) -> Proxy {
        Proxy::start_with(filters, clusters, 1, |_, _| {})
    }

    /// `edit` may change each listener, given with its position.
    pub fn start_with(
        filters: &[Option<Value>],
        mut clusters: Vec<Value>,
        workers: usize,
        edit: impl Fn(usize, &mut Value),
    ) -> Proxy {
        let (origin, admin) = (Origin::start(), free_address());
        let addresses: Vec<SocketAddr> = filters.iter().map(|_| free_address()).collect();
        let mut listeners: Vec<Value> = filters
            .iter()
            .zip(&addresses)
            .map(|(filter, address)| listener(*address, filter))
            .collect();
        (0..).zip(&mut listeners).for_each(|(index, listener)| edit(index, listener));
        clusters.push(cluster("origin", origin.address));
        let config = json!({"admin": {"address": socket(admin)}, "static_resources": {"listeners": listeners, "clusters": clusters}});
        let file = tempfile::NamedTempFile::with_suffix(".json").unwrap();
        std::fs::write(&file, config.to_string()).unwrap();
        machine::pin_to_all(&[machine::ENVOY_CORE, machine::LOAD_CORE][..workers.min(2)]);
        let envoy = Envoy::start(Path::new("."), file.path(), admin, workers);
        machine::pin_to(machine::LOAD_CORE);
        Proxy { envoy, listeners: addresses, _origin: origin }
    }
}

/// The config of one of Envoy's HTTP filters, by its type's name.
pub fn filter(type_name: &str, mut config: Value) -> Option<Value> {
    config["@type"] =
        format!("type.googleapis.com/envoy.extensions.filters.http.{type_name}").into();
    Some(json!({"name": type_name, "typed_config": config}))
}

pub fn wasm(name: &str, module: &str, configuration: &Value) -> Option<Value> {
    let environment = json!({"host_env_keys": ["LEVEE_TOKEN"]});
    let vm = json!({"vm_id": name, "environment_variables": environment, "runtime": "envoy.wasm.runtime.v8", "code": {"local": {"filename": module}}});
    let configuration = json!({"@type": "type.googleapis.com/google.protobuf.StringValue", "value": configuration.to_string()});
    let plugin = json!({"name": name, "failure_policy": "FAIL_RELOAD", "allow_on_headers_stop_iteration": true, "vm_config": vm, "configuration": configuration});
    filter("wasm.v3.Wasm", json!({ "config": plugin }))
}

/// Clients are told apart by X-Forwarded-For, so that 32 connections can stand for any number.
pub fn levee(name: &str, mut file: Value) -> Option<Value> {
    file["client_ip"] = json!({"trust_proxy_address": true});
    wasm(name, crate::MODULE, &file)
}

/// The same for the native module.
pub fn native(name: &str, mut file: Value) -> Option<Value> {
    file["client_ip"] = json!({"trust_proxy_address": true});
    native_as_written(name, &file)
}

pub fn native_as_written(name: &str, file: &Value) -> Option<Value> {
    let module = json!({"module": {"local": {"filename": crate::NATIVE_MODULE}}, "do_not_close": true, "metrics_namespace": "wasmcustom"});
    let file = json!({"@type": "type.googleapis.com/google.protobuf.StringValue", "value": file.to_string()});
    let config =
        json!({"dynamic_module_config": module, "filter_name": name, "filter_config": file});
    filter("dynamic_modules.v3.DynamicModuleFilter", config)
}

pub fn cluster(name: &str, server: SocketAddr) -> Value {
    let endpoints = json!([{"lb_endpoints": [{"endpoint": {"address": socket(server)}}]}]);
    json!({"name": name, "load_assignment": {"cluster_name": name, "endpoints": endpoints}})
}

fn listener(address: SocketAddr, under_test: &Option<Value>) -> Value {
    let router = filter("router.v3.Router", json!({}));
    let mut filters = match under_test {
        Some(Value::Array(several)) => several.clone(),
        one => one.iter().cloned().collect(),
    };
    filters.extend(router);
    let routes = json!([{"match": {"prefix": "/"}, "route": {"cluster": "origin"}}]);
    let manager = json!({
        "@type": "type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager",
        "stat_prefix": "bench",
        "http_filters": filters,
        "route_config": {"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": routes}]},
    });
    json!({"address": socket(address), "connection_balance_config": {"exact_balance": {}}, "filter_chains": [{"filters": [{"name": "http", "typed_config": manager}]}]})
}

fn socket(address: SocketAddr) -> Value {
    json!({"socket_address": {"address": address.ip().to_string(), "port_value": address.port()}})
}
