//! What the adapters for proxy-wasm and for Envoy's native ABI have in common.

mod calls;
pub mod certificates;
mod headers;
mod metrics;
mod peer;
mod role;

pub use calls::{CallFormat, ResponseHead};
pub use headers::Headers;
pub use metrics::{MetricHost, MetricKind, Metrics, REJECTED_FILE};
pub use peer::Peer;
pub use role::{LimiterRole, REPORT_VARIABLE};

use crate::time::Millis;

/// How long a replaced policy file waits for a failed limiter, to hand over its unreported usage.
pub const LINGER: Millis = Millis::MINUTE.times(10);
/// Holds what Envoy's `jwt_authn` has verified, under each provider's `payload_in_metadata`.
pub const JWT_FILTER: &str = "envoy.filters.http.jwt_authn";
