# Envoy with Levee before one origin.
node: { id: levee, cluster: levee }

# Levee's counters are at /stats?filter=levee. Keep this address private.
admin:
  address: { socket_address: { address: "127.0.0.1", port_value: 9901 } }

# In /stats/prometheus, a policy's name becomes a label.
stats_config:
  stats_tags:
    - tag_name: policy
      regex: '^wasmcustom\.levee\.policy\.((.+)\.)[a-z_]+$'

# Envoy asks for some cap on open connections. Lower it to suit the machine's memory.
overload_manager:
  resource_monitors:
    - name: envoy.resource_monitors.global_downstream_max_connections
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.resource_monitors.downstream_connections.v3.DownstreamConnectionsConfig
        max_active_downstream_connections: 1000000

static_resources:
  listeners:
    - name: ingress
      address: { socket_address: { address: "127.0.0.1", port_value: 10000 } }
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: ingress
                # Without this, Envoy takes the client's address from X-Forwarded-For, which anyone
                # can forge. Behind a load balancer, keep it and set client_ip in the policy file.
                use_remote_address: true
                upgrade_configs: [{ upgrade_type: websocket }]
                # nginx's proxy_pass and many health checks send HTTP/1.0, which need not name a host.
                http_protocol_options: { accept_http_10: true, default_host_for_http_10: "localhost" }
                http_filters:
                  # Filters for CORS and JWTs go before Levee.
                  - name: levee
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
                      config:
                        # Counters belong to this name and the vm_id below. They survive a reload that keeps both.
                        name: levee
                        # After a fault in the module, FAIL_CLOSED would answer 503 and FAIL_OPEN would stop limiting,
                        # each until Envoy restarts. This builds the worker a new VM, and counters are kept.
                        failure_policy: FAIL_RELOAD
                        reload_config:
                          backoff: { base_interval: 0.1s, max_interval: 1s }
                        # The origin gets no headers while a policy reads the body.
                        allow_on_headers_stop_iteration: true
                        vm_config:
                          vm_id: levee
                          runtime: envoy.wasm.runtime.v8
                          environment_variables:
                            key_values:
                              # Tells the module that the HTTP filter has allow_on_headers_stop_iteration.
                              LEVEE_HOLDS_HEADERS: "1"
                          code:
                            local: { filename: "dist/levee.wasm" }
                        configuration:
                          "@type": type.googleapis.com/google.protobuf.StringValue
                          # The policy file. Envoy cannot include one, so this is a copy.
                          value: |
                            {
                              "policies": [
                                { "name": "flood", "limit": 100, "window": "10s" },
                                { "name": "network", "limit": 3000, "window": "10s", "ipv4_prefix": 24, "ipv6_prefix": 48 },
                                { "name": "login", "route": "/login", "methods": ["POST"], "limit": 5, "window": "1m" }
                              ]
                            }
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                route_config:
                  virtual_hosts:
                    - name: origin
                      domains: ["*"]
                      routes:
                        # A stand-in for your origin. `levee export envoy --upstream HOST:PORT` writes a real route.
                        - match: { prefix: / }
                          direct_response: { status: 200, body: { inline_string: "hello from the origin\n" } }
  clusters: []
