//! Whose certificate the client showed, and what the host says of it.

use levee::adapter::certificates;

use crate::host::{self, Shared};

/// In the order that Envoy's own RBAC tries them.
const IDENTITIES: [&[u8]; 3] = [
    b"connection\0uri_san_peer_certificate",
    b"connection\0dns_san_peer_certificate",
    b"connection\0subject_peer_certificate",
];

/// The name in the certificate of the current request's connection, verified or not.
pub fn identity() -> Option<Vec<u8>> {
    IDENTITIES.into_iter().find_map(host::property)
}

/// Whether that certificate can be believed.
pub fn is_verified() -> bool {
    let Some(is_valid) = host::property(b"connection\0peer_certificate_valid") else {
        // Envoy 1.36 has no way to tell. Believing no certificate there would break ordinary
        // mutual TLS, where the handshake has already turned away those that fail.
        return true;
    };
    let is_valid = is_valid == [1];
    let Some(digest) = host::property(b"connection\0sha256_peer_certificate_digest") else {
        return is_valid;
    };
    let port = host::property(b"destination\0port").unwrap_or_default();
    let server_name = host::property(b"connection\0requested_server_name").unwrap_or_default();
    certificates::is_verified(&Shared, is_valid, &[digest, port, server_name].concat(), host::now())
}
