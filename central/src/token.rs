//! A secret that callers show in the header `authorization`.

use levee::account::{KeyHash, key_hash};
use subtle::ConstantTimeEq;

/// Hashed, so that comparing takes the same time whatever the length.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Token(KeyHash);

impl Token {
    pub fn new(secret: &str) -> Token {
        Token(key_hash(format!("Bearer {secret}").as_bytes()))
    }

    pub fn is_in(&self, header: &[u8]) -> bool {
        key_hash(header).ct_eq(&self.0).into()
    }
}
