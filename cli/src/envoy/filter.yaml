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
    vm_config:
      vm_id: levee
      runtime: envoy.wasm.runtime.v8
      $ENVIRONMENT
      code:
        local: { filename: $MODULE }
    configuration:
      "@type": type.googleapis.com/google.protobuf.StringValue
      # The policy file. Envoy cannot include one, so this is a copy.
      value: |
        $POLICY
