//! Decides who gets in at the admin port.

use std::net::IpAddr;
use std::sync::Mutex;
use std::time::Instant;

use levee::account::key_hash;

use super::failed_sign_ins::FailedSignIns;
use super::operator::Operator;
use super::tokens::TokenFile;
use crate::locked;
use crate::token::Token;

pub struct Guard {
    /// `LEVEE_ADMIN_TOKEN`, if it is set.
    shared_token: Option<Token>,
    /// The last valid version of `--admin-tokens`, if that was given.
    named_tokens: Mutex<Option<TokenFile>>,
    failures: Mutex<FailedSignIns>,
    is_on_loopback: bool,
}

/// What a request's `authorization` header shows.
pub enum SignIn {
    Accepted(Operator),
    /// This includes credentials of another scheme, which a proxy in front may have asked for.
    NoToken,
    WrongToken,
}

impl Guard {
    pub fn new(shared_token: Option<&str>, is_on_loopback: bool) -> Guard {
        Guard {
            shared_token: shared_token.map(Token::new),
            named_tokens: Mutex::default(),
            failures: Mutex::default(),
            is_on_loopback,
        }
    }

    /// Every request is checked on its own, so this also applies to connections that are open.
    pub fn set_named_tokens(&self, tokens: TokenFile) {
        *locked(&self.named_tokens) = Some(tokens);
    }

    /// `credentials` is the value of a request's `authorization`.
    pub(in crate::frontend) fn check(&self, credentials: &[u8]) -> SignIn {
        let Some(token) = credentials.strip_prefix(b"Bearer ") else { return SignIn::NoToken };
        if self.shared_token.is_some_and(|shared| shared.is_in(credentials)) {
            return SignIn::Accepted(Operator::with_shared_token());
        }
        let hash = key_hash(token);
        match locked(&self.named_tokens).as_ref().and_then(|file| file.holder(&hash)) {
            Some(operator) => SignIn::Accepted(operator.clone()),
            None => SignIn::WrongToken,
        }
    }

    /// Logs a failed sign-in, and returns when it may be answered.
    pub(super) async fn slow_down(&self, peer: IpAddr) {
        let failure = locked(&self.failures).add(peer, Instant::now());
        if let Some(line) = failure.log_line {
            log::warn!("{line}");
        }
        tokio::time::sleep(failure.delay).await;
    }

    /// What to tell a caller that was not let in.
    pub(super) fn refusal(&self) -> &'static str {
        match (self.shared_token, &*locked(&self.named_tokens)) {
            (_, Some(_)) => "the token is not one of the limiter's admin tokens",
            (Some(_), None) => "the token is not the limiter's LEVEE_ADMIN_TOKEN",
            (None, None) => "the limiter was started without LEVEE_ADMIN_TOKEN or --admin-tokens",
        }
    }

    pub(super) fn is_on_loopback(&self) -> bool {
        self.is_on_loopback
    }
}
