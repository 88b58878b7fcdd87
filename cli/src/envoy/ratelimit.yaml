typed_config:
  "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
  domain: $DOMAIN
  # A call that times out is admitted, so this must outlast a burst.
  timeout: $TIMEOUT
  # Without the limiter, requests are admitted. Set this to answer them 500 instead.
  failure_mode_deny: false
  rate_limited_as_resource_exhausted: true
  rate_limit_service:
    transport_api_version: V3
    grpc_service:
      envoy_grpc: { cluster_name: $CLUSTER }
      # Envoy must have the limiter's secret in its environment, unless the limiter listens on loopback.
      initial_metadata: [{ key: authorization, value: "Bearer %ENVIRONMENT(LEVEE_TOKEN)%" }]
  rate_limits:
    # Without skip_if_absent, a request that lacks one header would skip every limit.
    - actions:
        - remote_address: {}
        $ACTIONS
    $PRESENCE
