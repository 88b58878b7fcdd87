# Envoy ends a filter's calls when its config is replaced, so this one carries the calls to the limiter.
# It sees no request.
- name: $NAME
  disabled: true
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.filters.http.dynamic_modules.v3.DynamicModuleFilter
    dynamic_module_config:
      module: { local: { filename: $MODULE } }
      do_not_close: true
    filter_name: $NAME
