typed_config:
  "@type": type.googleapis.com/envoy.extensions.filters.network.wasm.v3.Wasm
  config:
    # The name, vm_config and policy file must be those of the HTTP filter, whose blocks it reads.
    name: levee
    root_id: connections
    # Envoy cannot rebuild a network filter after a fault, and FAIL_CLOSED would close every connection.
    failure_policy: FAIL_OPEN
    $MODULE_AND_FILE
