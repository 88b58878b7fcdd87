//! The symmetric signatures of Standard Webhooks.

use std::ops::RangeInclusive;
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ring::hmac;

const KEY_BYTES: RangeInclusive<usize> = 24..=64;

pub struct WebhookSecret(hmac::Key);

impl FromStr for WebhookSecret {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<WebhookSecret, &'static str> {
        let encoded = text.strip_prefix("whsec_").ok_or("does not start with whsec_")?;
        let key = BASE64_STANDARD.decode(encoded).or(Err("is not base64 after whsec_"))?;
        if !KEY_BYTES.contains(&key.len()) {
            return Err("does not hold 24 to 64 bytes");
        }
        Ok(WebhookSecret(hmac::Key::new(hmac::HMAC_SHA256, &key)))
    }
}

impl WebhookSecret {
    /// The value of `webhook-signature`.
    pub(super) fn sign(&self, id: &str, unix_seconds: u64, body: &str) -> String {
        let tag = hmac::sign(&self.0, format!("{id}.{unix_seconds}.{body}").as_bytes());
        format!("v1,{}", BASE64_STANDARD.encode(tag))
    }
}
