# For `promtool test rules`.
rule_files: [alerts.yaml]
evaluation_interval: 30s
tests:
  - name: a spike fires and steady refusals do not
    interval: 30s
    input_series:
      - { series: 'levee_policy_refused{policy="flood"}', values: 0+3x180 540+3000x20 }
      - { series: 'levee_policy_refused{policy="steady"}', values: 0+300x200 }
    alert_rule_test:
      - { alertname: LeveeRefusalSpike, eval_time: 89m, exp_alerts: [] }
      - alertname: LeveeRefusalSpike
        eval_time: 95m
        exp_alerts:
          - exp_labels: { severity: warning, policy: flood }
            exp_annotations: { summary: "flood refuses far more than usual. `levee top` shows whom." }
  - name: failed logins under a policy that had none
    interval: 30s
    input_series:
      - { series: 'levee_policy_counted{policy="login"}', values: 0x180 0+60x20 }
    alert_rule_test:
      - { alertname: LeveeFailedLoginSpike, eval_time: 89m, exp_alerts: [] }
      - alertname: LeveeFailedLoginSpike
        eval_time: 96m
        exp_alerts:
          - exp_labels: { severity: warning, policy: login }
            exp_annotations: { summary: "login counts far more failures than usual." }
  - name: an outage fires and a blip does not
    interval: 30s
    input_series:
      - { series: 'levee_central_decided_alone{instance="a"}', values: 0x10 5x20 5+100x20 }
    alert_rule_test:
      - { alertname: LeveeLimiterDown, eval_time: 7m, exp_alerts: [] }
      - alertname: LeveeLimiterDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: "Proxies decide without the limiter. Their logs name the cause." }
  - name: lasting slowness fires and a rare late call does not
    interval: 30s
    input_series:
      - { series: 'levee_central_calls{instance="p"}', values: 0+1000x80 }
      - { series: 'levee_central_late_calls{instance="p"}', values: 0+1x40 40+500x40 }
      - { series: 'levee_limiter_store_seconds_count{instance="a"}', values: 0+1000x80 }
      - { series: 'levee_limiter_slow_store_calls_total{instance="a"}', values: 0+1x40 40+500x40 }
      - { series: 'levee_limiter_slow_lookups_total{instance="a"}', values: 0+1x40 40+500x40 }
    alert_rule_test:
      - { alertname: LeveeLimiterSlow, eval_time: 19m, exp_alerts: [] }
      - { alertname: LeveeStoreSlow, eval_time: 19m, exp_alerts: [] }
      - { alertname: LeveeKeysEndpointSlow, eval_time: 19m, exp_alerts: [] }
      - alertname: LeveeLimiterSlow
        eval_time: 35m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: "The limiter answers too late. Move it nearer, or raise central.timeout." }
      - alertname: LeveeStoreSlow
        eval_time: 35m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "The store of a is slow. Move it nearer, or raise central.timeout." }
      - alertname: LeveeKeysEndpointSlow
        eval_time: 35m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "New keys wait for the keys endpoint of a. Make it faster." }
  - name: the keys endpoint
    interval: 30s
    input_series:
      - { series: 'levee_limiter_directory_up{instance="a"}', values: 1x10 0x10 }
    alert_rule_test:
      - { alertname: LeveeKeysEndpointDown, eval_time: 6m, exp_alerts: [] }
      - alertname: LeveeKeysEndpointDown
        eval_time: 9m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations: { summary: "The keys endpoint of a fails, so any new key gets the best plan." }
  - name: only a limiter that is gone
    interval: 30s
    input_series:
      - { series: 'up{job="levee",instance="a"}', values: 1x10 0x20 }
      - { series: 'up{job="other",instance="b"}', values: 0x30 }
      - { series: 'levee_limiter_store_up{job="levee",instance="a"}', values: 1x10 stale }
    alert_rule_test:
      - { alertname: LeveeLimiterNotScraped, eval_time: 4m, exp_alerts: [] }
      - alertname: LeveeLimiterNotScraped
        eval_time: 14m
        exp_alerts:
          - exp_labels: { severity: warning, job: levee, instance: a }
            exp_annotations: { summary: "The limiter a does not answer." }
  - name: the store
    interval: 30s
    input_series:
      - { series: 'levee_limiter_store_up{instance="a"}', values: 1x10 0x10 }
    alert_rule_test:
      - { alertname: LeveeStoreDown, eval_time: 5m, exp_alerts: [] }
      - alertname: LeveeStoreDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations: { summary: "The store of a takes no writes." }
  - name: lasting evictions fire and a spray does not
    interval: 30s
    input_series:
      - { series: 'levee_live_evictions{instance="a"}', values: 0+50x100 }
      - { series: 'levee_table_used_percent{instance="a"}', values: 100x100 }
      - { series: 'levee_live_evictions{instance="b"}', values: 0+50x10 500x90 }
      - { series: 'levee_table_used_percent{instance="b"}', values: 100x100 }
    alert_rule_test:
      - { alertname: LeveeTableTooSmall, eval_time: 20m, exp_alerts: [] }
      - alertname: LeveeTableTooSmall
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "a keeps evicting live counters. Raise table.slots." }
  - name: a rejected file
    interval: 30s
    input_series:
      - { series: 'levee_file_rejected{instance="a"}', values: 0 0 1 1 }
    alert_rule_test:
      - { alertname: LeveeFileRejected, eval_time: 30s, exp_alerts: [] }
      - alertname: LeveeFileRejected
        eval_time: 90s
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations: { summary: "a limits nothing, as it rejected its policy file. Its log says why." }
  - name: a new pod without the module fires, and a sidecar or a slow start does not
    interval: 1m
    input_series:
      - { series: 'envoy_server_live{job="pods", app="edge", instance="old"}', values: 1x10 stale }
      - { series: 'levee_file_rejected{job="pods", app="edge", instance="old"}', values: 0x10 stale }
      - { series: 'envoy_server_live{job="pods", app="edge", instance="slow"}', values: 1x10 stale }
      - { series: 'levee_file_rejected{job="pods", app="edge", instance="slow"}', values: _x2 0x8 stale }
      - { series: 'envoy_server_live{job="pods", app="edge", instance="new"}', values: _x10 1x20 }
      - { series: 'envoy_server_live{job="pods", app="shop", instance="sidecar"}', values: 1x30 }
    alert_rule_test:
      - { alertname: LeveeModuleMissing, eval_time: 9m, exp_alerts: [] }
      - { alertname: LeveeModuleNowhere, eval_time: 9m, exp_alerts: [] }
      - alertname: LeveeModuleMissing
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: critical, job: pods, app: edge, instance: new }
            exp_annotations:
              summary: new runs without the module, and limits nothing. See whether its image can be pulled.
  - name: an image that was never pulled
    interval: 1m
    input_series:
      - { series: 'envoy_server_live{job="pods", instance="a"}', values: 1x10 }
    alert_rule_test:
      - { alertname: LeveeModuleNowhere, eval_time: 2m, exp_alerts: [] }
      - alertname: LeveeModuleNowhere
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: No proxy that is scraped has loaded the module. See whether its image can be pulled.
  - name: bodies that keep filling the memory fire and one burst does not
    interval: 1m
    input_series:
      - { series: 'levee_body_memory_full{instance="a"}', values: 0x2 50x10 50+100x10 }
    alert_rule_test:
      - { alertname: LeveeBodyMemoryFull, eval_time: 9m, exp_alerts: [] }
      - alertname: LeveeBodyMemoryFull
        eval_time: 22m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: a has no room for some bodies. Limit each address on that route, or lower max_body.
  - name: lasting shedding fires and a short storm does not
    interval: 30s
    input_series:
      - { series: 'levee_shed{instance="a"}', values: 0x4 500x15 500+3000x10 }
    alert_rule_test:
      - { alertname: LeveeOriginOverloaded, eval_time: 3m, exp_alerts: [] }
      - { alertname: LeveeOriginOverloaded, eval_time: 5m, exp_alerts: [] }
      - alertname: LeveeOriginOverloaded
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations:
              summary: a keeps shedding requests. Give the origin more capacity, or find the cause with `levee top`.
  - name: many values past the limit fire and a few do not
    interval: 1m
    input_series:
      - { series: 'levee_distinct_exceeded{instance="a"}', values: 0+1x10 10+4x10 }
      - { series: 'levee_distinct_exceeded{instance="b"}', values: 0x10 0+4x10 }
    alert_rule_test:
      - { alertname: LeveeDistinctValuesExceeded, eval_time: 10m, exp_alerts: [] }
      - alertname: LeveeDistinctValuesExceeded
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: Clients go over a limit on distinct values, as in credential stuffing or with a leaked key. `levee top` shows who.
