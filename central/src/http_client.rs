//! The HTTP client for the user's own servers: the keys endpoint and the webhook's receiver.

use std::time::Duration;

use ureq::tls::{RootCerts, TlsConfig};

/// It follows no redirect and uses no proxy, so a request goes only where the user has sent it.
pub fn http_client(timeout: Duration, idle_connections: usize) -> ureq::Agent {
    ureq::Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .timeout_global(Some(timeout))
        .http_status_as_error(false)
        .max_redirects(0)
        .proxy(None)
        .max_idle_connections(idle_connections)
        .max_idle_connections_per_host(idle_connections)
        .build()
        .new_agent()
}
