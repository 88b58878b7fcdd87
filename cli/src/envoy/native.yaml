typed_config:
  "@type": $TYPE
  dynamic_module_config:
    module: { local: { filename: $MODULE } }
    do_not_close: true
    # This gives its metrics the names that the wasm module's have.
    metrics_namespace: wasmcustom
  # Counters belong to this name, and the filters for connections find the HTTP filter by it.
  filter_name: levee
  $FILE
