vm_config:
  vm_id: levee
  runtime: envoy.wasm.runtime.v8
  environment_variables:
    key_values:
      # Tells the module that the HTTP filter has allow_on_headers_stop_iteration.
      LEVEE_HOLDS_HEADERS: "1"
      $REPORT
    $TOKEN
  code:
    local: { filename: $MODULE }
configuration:
  "@type": type.googleapis.com/google.protobuf.StringValue
  # The policy file. Envoy cannot include one, so this is a copy.
  value: |
    $POLICY
