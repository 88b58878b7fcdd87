//! The limiter as its front ends see it.

use std::sync::{Mutex, MutexGuard, PoisonError};

use levee::account::{KeyHash, key_hash};
use levee::wire::{self, Call};
use levee::{Config, Time};
use subtle::ConstantTimeEq;

use crate::directory::Resolution;
use crate::engine::Engine;
use crate::store::{self, Store, StoreError};

/// Why a call is turned down. Nothing in it has been carried out.
#[derive(Debug, thiserror::Error)]
pub enum Rejection {
    #[error("the call needs the header \"authorization: Bearer LEVEE_TOKEN\"")]
    WrongToken,
    #[error(
        "the call is over the limit of {} items or {} bytes",
        wire::MAX_ITEMS,
        wire::MAX_CALL_BYTES
    )]
    TooLarge,
    #[error("the call is malformed")]
    Malformed,
    #[error("this limiter cannot read the proxy's policy file; upgrade the limiter first")]
    UnreadableFile,
}

impl Rejection {
    pub fn status(&self) -> u16 {
        match self {
            Rejection::WrongToken => 401,
            Rejection::TooLarge => 413,
            Rejection::Malformed | Rejection::UnreadableFile => 400,
        }
    }
}

pub struct Limiter {
    /// Hashed, so that comparing takes the same time whatever the length.
    authorization: KeyHash,
    engine: Mutex<Engine>,
}

impl Limiter {
    pub fn new(config: Config, store: Store, token: &str) -> Limiter {
        let authorization = key_hash(format!("Bearer {token}").as_bytes());
        Limiter { authorization, engine: Mutex::new(Engine::new(config, store)) }
    }

    /// `header` is the value of the call's `authorization`.
    pub fn authorize(&self, header: &[u8]) -> Result<(), Rejection> {
        if key_hash(header).ct_eq(&self.authorization).into() {
            Ok(())
        } else {
            Err(Rejection::WrongToken)
        }
    }

    pub fn read(body: &[u8]) -> Result<Call, Rejection> {
        let call: Call = wire::decode(body).ok_or(Rejection::Malformed)?;
        if call.items.len() > wire::MAX_ITEMS { Err(Rejection::TooLarge) } else { Ok(call) }
    }

    /// The body of the answer. `resolutions` has one entry for each of the call's items.
    pub fn answer(
        &self,
        call: &Call,
        resolutions: &[Resolution],
        now: Time,
    ) -> Result<Vec<u8>, Rejection> {
        if let Some(file) = call.file.as_ref().filter(|_| !self.engine().files.knows(call.digest)) {
            let config = Config::parse(file.as_bytes()).map_err(|_| Rejection::UnreadableFile)?;
            self.engine().files.add(call.digest, config);
        }
        let answer = self.engine().answer(call, resolutions, now);
        Ok(wire::encode(wire::ANSWER_MARK, &answer))
    }

    pub fn reload(&self, config: Config) {
        self.engine().files.replace_own(config);
    }

    /// Frees what has expired and makes the store's file safe. Call it twice a second. It holds up
    /// decisions only for moments.
    pub fn keep_up(&self, now: Time) {
        self.engine().leases.sweep(now);
        store::keep_up(&|step| step(&mut self.engine().store), now);
    }

    pub fn counters(&self) -> usize {
        self.engine().store.counters()
    }

    /// Writes every counter out, the short ones too.
    pub fn close(&self) -> Result<(), StoreError> {
        store::rewrite(&|step| step(&mut self.engine().store))
    }

    fn engine(&self) -> MutexGuard<'_, Engine> {
        // A fault in one call must not end all later ones.
        self.engine.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
