//! The exported manifests, in real Envoy. Neither control plane runs here, so this file turns them into the
//! config that each one's source would: Istio 1.30 and Envoy Gateway 1.9.

use std::io::Write;

use levee_host_test::Request;
use levee_test_support::{Connection, admitted, is_closed_at_accept, wait_until};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::rig::{Folder, Limiter, Site};

const PLANES: [&str; 2] = ["istio", "envoy-gateway"];
const TYPES: &str = "type.googleapis.com/envoy.extensions";
const FLOOD: &str = r#"{"name": "flood", "route": "/*", "limit": 3, "window": "1h", "burst": 0}"#;

fn export(plane: &str, policy: &str, options: &str) -> Vec<Value> {
    let arguments = format!(
        "export {plane} --config levee.json --image example.com/levee:1 --gateway edge {options}"
    );
    let text = Folder::with(&[("levee.json", policy)]).levee(&arguments).succeeded();
    serde_norway::Deserializer::from_str(&text)
        .map(|document| Value::deserialize(document).unwrap())
        .collect()
}

fn yaml(text: &Value) -> Value {
    serde_norway::from_str(text.as_str().unwrap()).unwrap()
}

fn wasm(kind: &str, mut plugin: Value, environment: Value, file: &Value) -> Value {
    plugin["vm_config"]["runtime"] = "envoy.wasm.runtime.v8".into();
    plugin["vm_config"]["code"] = json!({"local": {"filename": "levee.wasm"}});
    plugin["vm_config"]["environment_variables"] = environment;
    plugin["configuration"] = json!({"@type": "type.googleapis.com/google.protobuf.StringValue", "value": file.to_string()});
    json!({"name": plugin["name"], "typed_config": {"@type": format!("{TYPES}.filters.{kind}.wasm.v3.Wasm"), "config": plugin}})
}

/// Every plugin has an empty `vm_id`, and a name of its own.
fn istio_plugin(resource: &Value) -> Value {
    let (spec, mut environment) =
        (&resource["spec"], json!({"host_env_keys": [], "key_values": {}}));
    for variable in spec["vmConfig"]["env"].as_array().unwrap() {
        match variable["valueFrom"] == "HOST" {
            true => {
                environment["host_env_keys"].as_array_mut().unwrap().push(variable["name"].clone())
            }
            false => {
                environment["key_values"][variable["name"].as_str().unwrap()] =
                    variable["value"].clone()
            }
        }
    }
    let name = format!(
        "default.{}~istio-translated-wasmplugin",
        resource["metadata"]["name"].as_str().unwrap()
    );
    let plugin = json!({"name": name, "root_id": spec["pluginName"], "failure_policy": spec["failStrategy"]});
    wasm(
        if spec["type"] == "NETWORK" { "network" } else { "http" },
        plugin,
        environment,
        &spec["pluginConfig"],
    )
}

fn apply(resource: &Value, resources: &mut Value) {
    let spec = &resource["spec"];
    let mut add = |pointer: &str, first: Value| {
        resources.pointer_mut(pointer).unwrap().as_array_mut().unwrap().insert(0, first)
    };
    let chain = "/listeners/0/filter_chains/0/filters";
    let proxy_protocol = json!({"name": "proxy", "typed_config": {"@type": format!("{TYPES}.filters.listener.proxy_protocol.v3.ProxyProtocol")}});
    match resource["kind"].as_str().unwrap() {
        "WasmPlugin" if spec["type"] == "NETWORK" => add(chain, istio_plugin(resource)),
        "WasmPlugin" => {
            add(&format!("{chain}/0/typed_config/http_filters"), istio_plugin(resource))
        }
        "EnvoyFilter" => add("/clusters", spec["configPatches"][0]["patch"]["value"].clone()),
        "ConfigMap" if resource["data"]["deployment"].is_null() => {}
        "ConfigMap" => {
            let annotation = &yaml(&resource["data"]["deployment"])["spec"]["template"]["metadata"]
                ["annotations"]["proxy.istio.io/config"];
            let topology = if annotation.is_null() {
                json!({})
            } else {
                yaml(annotation)["gatewayTopology"].take()
            };
            if topology["proxyProtocol"].is_object() {
                add("/listeners/0/listener_filters", proxy_protocol);
            }
            manager(resources)["xff_num_trusted_hops"] = topology["numTrustedProxies"].clone();
        }
        "EnvoyExtensionPolicy" => {
            let entry = &spec["wasm"][0];
            let plugin = json!({"name": entry["name"], "fail_open": entry["failOpen"], "vm_config": {"vm_id": "envoyextensionpolicy/default/levee/wasm/0"}});
            add(
                &format!("{chain}/0/typed_config/http_filters"),
                wasm(
                    "http",
                    plugin,
                    json!({"host_env_keys": entry["env"]["hostKeys"]}),
                    &entry["config"],
                ),
            );
        }
        "EnvoyProxy" => add(
            "/clusters",
            yaml(&spec["bootstrap"]["value"])["static_resources"]["clusters"][0].take(),
        ),
        "ClientTrafficPolicy" if spec["proxyProtocol"].is_object() => {
            add("/listeners/0/listener_filters", proxy_protocol)
        }
        "ClientTrafficPolicy" => {
            let hops =
                spec["clientIPDetection"]["xForwardedFor"]["numTrustedHops"].as_u64().unwrap();
            let detection = json!({"@type": format!("{TYPES}.http.original_ip_detection.xff.v3.XffConfig"), "xff_num_trusted_hops": hops - 1, "skip_xff_append": false});
            manager(resources)["use_remote_address"] = false.into();
            manager(resources)["original_ip_detection_extensions"] =
                json!([{"name": "xff", "typed_config": detection}]);
        }
        other => panic!("{other} is not modelled"),
    }
}

fn manager(resources: &mut Value) -> &mut Value {
    &mut resources["listeners"][0]["filter_chains"][0]["filters"]
        .as_array_mut()
        .unwrap()
        .last_mut()
        .unwrap()["typed_config"]
}

fn gateway(manifests: &[Value]) -> Site {
    Site::start(r#"{"policies": []}"#, 2, |text, _| {
        let mut bootstrap = yaml(&text.into());
        let resources = &mut bootstrap["static_resources"];
        resources["listeners"][0]["listener_filters"] = json!([]);
        manager(resources)["http_filters"].as_array_mut().unwrap().remove(0);
        manifests.iter().for_each(|resource| apply(resource, resources));
        bootstrap.to_string()
    })
}

#[test]
fn each_plane_limits_floods_and_reaches_the_limiter_with_the_same_file() {
    let quota = r#"{"name": "quota", "route": "/api", "tier": "pro", "limit": 2, "window": "month", "on_failure": "closed"}"#;
    let policy = format!(
        r#"{{"response": {{"body": "a\/b \ud83d\ude00 \u0085 {{{{ {{%"}}, "central": {{"timeout": "10s"}}, "policies": [{FLOOD}, {quota}]}}"#
    );
    for plane in PLANES {
        let limiter = Limiter::start(&policy);
        let site = gateway(&export(plane, &policy, &format!("--limiter {}", limiter.address)));
        let forged = (0..5).map(|n| {
            site.send(
                &Request::get("/")
                    .from("127.0.0.2")
                    .header("x-forwarded-for", format!("203.0.113.{n}")),
            )
        });
        let answers: Vec<_> = forged.collect();
        assert_eq!(
            (answers[2].status, answers[3].status, &*answers[4].body),
            (200, 429, "a/b 😀 \u{85} {{ {%"),
            "{plane}"
        );
        let paying = [3, 4, 5].map(|n| {
            site.send(&Request::get("/api").key("k-pro").from(&format!("127.0.0.{n}"))).status
        });
        assert_eq!(paying, [200, 200, 429], "{plane}");
        site.wait_for_counter("levee.policy.quota.refused", 1);
        site.wait_for_counter("levee.central.other_policy_file", 0);
    }
}

#[test]
fn each_plane_finds_the_client_behind_each_kind_of_load_balancer() {
    for plane in PLANES {
        for (client_ip, options) in [
            (r#""client_ip": {"trusted_proxies": "127.0.0.2"},"#, ""),
            (r#""client_ip": {"trust_proxy_address": true},"#, "--trusted-hops 1"),
            ("", "--proxy-protocol"),
        ] {
            let site = gateway(&export(
                plane,
                &format!(r#"{{{client_ip} "policies": [{FLOOD}]}}"#),
                options,
            ));
            let status = |(forged, client): (u8, u8)| {
                let request = Request::get("/")
                    .from("127.0.0.2")
                    .header("x-forwarded-for", format!("198.51.100.{forged}, 203.0.113.{client}"));
                let mut connection = Connection::open(site.address, request.peer);
                if client_ip.is_empty() {
                    write!(
                        connection.stream(),
                        "PROXY TCP4 203.0.113.{client} 127.0.0.1 40000 80\r\n"
                    )
                    .unwrap();
                }
                connection.send(&request).status
            };
            assert_eq!(
                [(1, 7), (2, 7), (3, 7), (4, 7), (4, 8)].map(status),
                [200, 200, 200, 429, 200],
                "{plane} {options}"
            );
        }
    }
}

#[test]
fn istio_s_plugins_share_one_vm_and_only_the_counters_that_they_are_meant_to() {
    let file = |table, limit| {
        format!(
            r#"{{{table} "policies": [{{"name": "flood", "limit": {limit}, "window": "1h", "penalty": "1h"}}]}}"#
        )
    };
    let mut manifests = export("istio", &file(r#""table": {"name": "levee"},"#, 5), "");
    manifests.insert(0, export("istio", &file("", 7), "--name another-team").remove(0));
    let site = gateway(&manifests);
    assert_eq!(admitted(site.address, 6, &Request::get("/").from("127.0.0.2")), 5);
    wait_until("the peer is closed", || is_closed_at_accept(site.address, "127.0.0.2"));
    assert!(!is_closed_at_accept(site.address, "127.0.0.3"));
}

#[test]
fn a_new_pod_of_istio_serves_even_if_the_module_rejects_its_file() {
    let mut manifests = export(
        "istio",
        &format!(r#"{{"connections": {{"concurrent": 9}}, "policies": [{FLOOD}]}}"#),
        "",
    );
    manifests[..2]
        .iter_mut()
        .for_each(|plugin| plugin["spec"]["pluginConfig"]["from_a_newer_release"] = true.into());
    let site = gateway(&manifests);
    assert_eq!(admitted(site.address, 5, &Request::get("/")), 5);
    site.wait_for_counter("levee.file_rejected", 1);
    assert!(site.envoy.process.output().contains("from_a_newer_release"));
}

#[test]
fn what_would_silently_fail_is_refused() {
    let closing = r#"{"connections": {"concurrent": 9}, "policies": [{"limit": 1, "window": "1m", "penalty": "1h"}]}"#;
    let tagging = r#"{"policies": [{"route": "/login", "key": "body:user", "limit": 1, "window": "1m", "action": "tag"}]}"#;
    let folder = Folder::with(&[
        ("closing.json", closing),
        ("tagging.json", tagging),
        ("plain.json", r#"{"policies": []}"#),
    ]);
    for (arguments, cause) in [
        ("istio --gateway a --config tagging.json", r#"its "key" reads the body"#),
        ("envoy-gateway --gateway a --config tagging.json", r#"its "key" reads the body"#),
        ("istio --gateway a --config closing.json", r#""table": {"name": "levee"}"#),
        ("envoy-gateway --gateway a --config closing.json", "no wasm network filter"),
        ("istio --gateway a --config plain.json --trusted-hops 1", "trust_proxy_address"),
        ("istio --config plain.json", "--gateway or --selector"),
        ("istio --config plain.json --gateway a;b", "a Kubernetes name"),
    ] {
        folder.levee(&format!("export {arguments} --image example.com/levee:1")).failed(2, cause);
    }
}
