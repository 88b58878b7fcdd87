# Envoy with Levee before one origin.
node: { id: levee, cluster: levee }

# Levee's counters are at /stats?filter=levee. Keep this address private.
admin:
  address: $ADMIN

# In /stats/prometheus, a policy's name becomes a label.
stats_config:
  stats_tags:
    - tag_name: policy
      regex: '^wasmcustom\.levee\.policy\.((.+)\.)[a-z_]+$'

$RUNTIME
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
      address: $LISTEN
      $ACCEPT_FILTERS
      filter_chains:
        - filters:
            $CONNECTION_FILTER
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: ingress
                # Without this, Envoy takes the client's address from X-Forwarded-For, which anyone
                # can forge. Behind a load balancer, keep it and set client_ip in the policy file.
                use_remote_address: true
                upgrade_configs: [{ upgrade_type: websocket }]
                # nginx's proxy_pass and many health checks send HTTP/1.0, which need not name a host.
                http_protocol_options: { accept_http_10: true, default_host_for_http_10: $DEFAULT_HOST }
                $ACCESS_LOG
                http_filters:
                  # Filters for CORS and JWTs go before Levee.
                  $EARLIER_FILTER
                  - name: levee
                    $FILTER
                  $CALLS_FILTER
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                route_config:
                  virtual_hosts:
                    - name: origin
                      domains: ["*"]
                      routes:
                        $ROUTES
          $TLS
  $CLUSTERS
