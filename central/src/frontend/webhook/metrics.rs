//! The webhook's metrics.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

#[derive(Clone, Default)]
pub struct WebhookMetrics {
    pub(super) delivered: Counter,
    pub(super) failed_posts: Counter,
    pub(super) dropped: Counter,
    pub(super) waiting: Gauge,
}

impl WebhookMetrics {
    pub fn register(&self, registry: &mut Registry) {
        let WebhookMetrics { delivered, failed_posts, dropped, waiting } = self.clone();
        let registry = registry.sub_registry_with_prefix("webhook");
        registry.register("delivered", "Events that the receiver took", delivered);
        registry.register("failed_posts", "Posts that got no 2xx in time", failed_posts);
        registry.register("dropped", "Events that found no room or were given up", dropped);
        registry.register("waiting", "Events in the store that are yet to be delivered", waiting);
    }
}
