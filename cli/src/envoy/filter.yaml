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
    $MODULE_AND_FILE
