//! `--webhook`: posts the outbox's events to the user's receiver, as Standard Webhooks specifies.

mod metrics;
mod payload;
mod secret;
mod sender;

use std::time::Duration;

use levee::Millis;
pub use metrics::WebhookMetrics;
pub use secret::WebhookSecret;
pub use sender::Sender;
use ureq::http::Uri;

use crate::backend::outbox::Event;
use crate::backend::system_time;
use crate::http_client::http_client;

const TIMEOUT: Duration = Duration::from_secs(15);
/// How many posts a replica has open at once.
const AT_ONCE: usize = 32;

pub struct Webhook {
    /// It may hold a secret, so only its host is ever shown.
    url: Uri,
    secret: WebhookSecret,
    agent: ureq::Agent,
}

/// Why an event was not delivered.
struct Undelivered {
    cause: String,
    /// From the receiver's `Retry-After`, and otherwise zero.
    retry_after: Millis,
}

impl Undelivered {
    fn because(cause: impl ToString) -> Undelivered {
        Undelivered { cause: cause.to_string(), retry_after: Millis::ZERO }
    }
}

impl Webhook {
    pub fn new(url: &str, secret: WebhookSecret) -> Result<Webhook, &'static str> {
        let url = url.parse().ok().filter(is_usable).ok_or("is not an http:// or https:// URL")?;
        Ok(Webhook { url, secret, agent: http_client(TIMEOUT, AT_ONCE) })
    }

    fn host(&self) -> &str {
        self.url.host().unwrap_or_default()
    }

    /// Blocks until the receiver has responded.
    fn post(&self, event: &Event) -> Result<(), Undelivered> {
        let (id, body) = (payload::id(event), payload::body(event));
        let seconds = system_time().0 / 1_000;
        let response = (self.agent.post(&self.url))
            .content_type("application/json")
            .header("webhook-id", &id)
            .header("webhook-timestamp", seconds)
            .header("webhook-signature", self.secret.sign(&id, seconds, &body))
            .send(&body)
            .map_err(|error| match error {
                // This error quotes the URL.
                ureq::Error::BadUri(_) => Undelivered::because("its URL cannot be used"),
                error => Undelivered::because(error),
            })?;
        if response.status().is_success() {
            return Ok(());
        }
        let header = response.headers().get("retry-after");
        let seconds = header.and_then(|value| value.to_str().ok()?.parse::<u32>().ok());
        Err(Undelivered {
            cause: format!("it answered {}", response.status().as_u16()),
            retry_after: Millis::SECOND.times(seconds.unwrap_or(0).into()),
        })
    }
}

fn is_usable(url: &Uri) -> bool {
    let Some(authority) = url.authority() else { return false };
    // A port that is out of range reads as no port, and the events would go to the usual one.
    let has_valid_port =
        authority.port().is_some() || authority.as_str().ends_with(authority.host());
    matches!(url.scheme_str(), Some("http" | "https"))
        && !authority.host().is_empty()
        && has_valid_port
}
