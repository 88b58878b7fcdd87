# Shows the native module a JWT's verified claims, and whether a client's certificate is valid.
- name: levee-facts
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.filters.http.set_filter_state.v3.Config
    on_request_headers:
      - object_key: $CLAIMS
        factory_key: envoy.string
        skip_if_empty: true
        format_string:
          omit_empty_values: true
          text_format_source: { inline_string: "%DYNAMIC_METADATA(envoy.filters.http.jwt_authn)%" }
      - object_key: $CERTIFICATE
        factory_key: envoy.string
        format_string:
          text_format_source: { inline_string: "%CEL(connection.peer_certificate_valid)%" }
