# Prometheus alerts for Levee. They need the limiter's /metrics, and Envoy's /stats/prometheus with the
# stats_tags that `levee export envoy` writes.
groups:
  - name: levee
    rules:
      - alert: LeveeRefusalSpike
        # Against the hour before, so that a policy which always refuses a little stays quiet.
        expr: |
          sum by (policy) (rate(levee_policy_refused[2m])) > 1
          unless sum by (policy) (rate(levee_policy_refused[2m]))
            <= 5 * sum by (policy) (rate(levee_policy_refused[1h] offset 15m))
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.policy }} refuses far more than usual. `levee top` shows whom."
      - alert: LeveeFailedLoginSpike
        # For a login guard, the answers that its `count` counts are the failures.
        expr: |
          sum by (policy) (rate(levee_policy_counted[2m])) > 0.5
          unless sum by (policy) (rate(levee_policy_counted[2m]))
            <= 5 * sum by (policy) (rate(levee_policy_counted[1h] offset 15m))
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.policy }} counts far more failures than usual."
      - alert: LeveeOriginOverloaded
        # By shed requests, since the gauge of a policy with a key shows only one of its origins.
        expr: rate(levee_shed[1m]) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} keeps shedding requests. Give the origin more capacity, or find the cause with `levee top`."
      - alert: LeveeDistinctValuesExceeded
        # One client that tries a few values too many stays quiet.
        expr: sum(increase(levee_distinct_exceeded[5m])) > 20
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: Clients go over a limit on distinct values, as in credential stuffing or with a leaked key. `levee top` shows who.
      - alert: LeveeLimiterDown
        # Seen from the proxies, so that it also covers the network and a wrong token.
        expr: sum(rate(levee_central_decided_alone[1m])) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Proxies decide without the limiter. Their logs name the cause.
      - alert: LeveeLimiterSlow
        expr: sum(rate(levee_central_late_calls[5m])) > 0.01 * sum(rate(levee_central_calls[5m]))
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The limiter answers too late. Move it nearer, or raise central.timeout.
      - alert: LeveeStoreSlow
        expr: rate(levee_limiter_slow_store_calls_total[5m]) > 0.01 * rate(levee_limiter_store_seconds_count[5m])
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The store of {{ $labels.instance }} is slow. Move it nearer, or raise central.timeout."
      - alert: LeveeKeysEndpointSlow
        expr: rate(levee_limiter_slow_lookups_total[5m]) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "New keys wait for the keys endpoint of {{ $labels.instance }}. Make it faster."
      - alert: LeveeKeysEndpointDown
        expr: levee_limiter_directory_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The keys endpoint of {{ $labels.instance }} fails, so any new key gets the best plan."
      - alert: LeveeLimiterNotScraped
        expr: up == 0 and on (job, instance) last_over_time(levee_limiter_store_up[1d]) >= 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The limiter {{ $labels.instance }} does not answer."
      - alert: LeveeStoreDown
        expr: levee_limiter_store_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The store of {{ $labels.instance }} takes no writes."
      - alert: LeveeTableTooSmall
        # A short spray of addresses is what eviction is for.
        expr: rate(levee_live_evictions[5m]) > 0 and levee_table_used_percent >= 80
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps evicting live counters. Raise table.slots."
      - alert: LeveeBodyMemoryFull
        expr: rate(levee_body_memory_full[2m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has no room for some bodies. Limit each address on that route, or lower max_body."
      - alert: LeveeModuleMissing
        # A loaded module always has this gauge. The labels after `and on` keep other Envoys, such as
        # sidecars, apart from the gateways that had it. A label that a target lacks does no harm.
        expr: |
          (envoy_server_live unless on (job, instance) levee_file_rejected)
          and on (job, namespace, app, istio, gateway_networking_k8s_io_gateway_name, gateway_envoyproxy_io_owning_gateway_name)
            last_over_time(levee_file_rejected[1d])
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} runs without the module, and limits nothing. See whether its image can be pulled."
      - alert: LeveeModuleNowhere
        # For a first rollout. Remove it if your Envoys only call the limiter over RLS.
        expr: absent(levee_file_rejected)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No proxy that is scraped has loaded the module. See whether its image can be pulled.
      - alert: LeveeFileRejected
        expr: levee_file_rejected == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} limits nothing, as it rejected its policy file. Its log says why."
