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
