//! Reads the parts of a request that tell who sent it.

use alloc::borrow::Cow;
use core::cell::OnceCell;
use core::net::IpAddr;

use ipnet::IpNet;

use crate::Config;
use crate::account::{Account, key_hash};
use crate::prelude::*;
use crate::request::key::{
    ApiKeySource, Key, Part, account_label, address_label, loggable, push_address, push_text,
    short_hex,
};
use crate::request::{self, Request, authorization};

/// The request carries a key twice. The origin might read either copy, so neither can be counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Repeated;

/// The most counters that one request is counted under for one policy. Browsers rarely send more than
/// two cookies of one name: the site's own, and its parent domain's.
const MAX_READINGS: usize = 4;

/// What reading a request's key has found out.
#[derive(Clone, Copy)]
pub struct KeyReading {
    /// Whether the subject is free of any unverified address.
    pub is_verified: bool,
    /// In how many ways an origin could read the key.
    pub readings: usize,
}

/// A request under a policy file, with its address worked out at most once.
pub struct Caller<'a, R> {
    pub request: &'a R,
    config: &'a Config,
    address: OnceCell<Option<IpAddr>>,
}

impl<'a, R: Request> Caller<'a, R> {
    pub fn new(request: &'a R, config: &'a Config) -> Caller<'a, R> {
        Caller { request, config, address: OnceCell::new() }
    }

    /// `None` if the address is missing or may be forged.
    pub fn address(&self) -> Option<IpAddr> {
        *self.address.get_or_init(|| self.config.client_ip.resolve(self.request))
    }

    pub fn has_key_header(&self) -> bool {
        matches!(&self.config.api_key, ApiKeySource::Header(name) if self.header_value(name) != Ok(None))
    }

    /// The address, if anything has asked for it.
    pub fn address_if_used(&self) -> Option<Option<IpAddr>> {
        self.address.get().copied()
    }

    pub fn api_key(&self) -> Result<Option<Cow<'a, [u8]>>, Repeated> {
        if let Some(key) = self.request.api_key().filter(|key| !key.is_empty()) {
            return Ok(Some(key.into()));
        }
        match &self.config.api_key {
            ApiKeySource::Header(name) if name == authorization::HEADER => {
                Ok(self.header_value(name)?.map(authorization::usual_spelling))
            }
            ApiKeySource::Header(name) => Ok(self.header_value(name)?.map(Cow::from)),
            ApiKeySource::Query(name) => self.query_key(name),
            ApiKeySource::Bearer => self.bearer_key(),
        }
    }

    fn query_key(&self, name: &str) -> Result<Option<Cow<'a, [u8]>>, Repeated> {
        single(request::query_values(self.request, name))
    }

    fn bearer_key(&self) -> Result<Option<Cow<'a, [u8]>>, Repeated> {
        let headers = self.request.headers(authorization::HEADER);
        let tokens = headers.flat_map(authorization::bearer_tokens);
        if tokens.clone().all(|token| token.is_none()) {
            return Ok(None);
        }
        single(tokens.map(|token| token.unwrap_or_default().into()))
    }

    /// Another spelling of the name may stand in for the header or repeat its value, as clients do
    /// that are unsure which one the origin wants.
    fn header_value(&self, name: &str) -> Result<Option<&'a [u8]>, Repeated> {
        let mut values = self.request.headers_in_any_spelling(name).map(<[u8]>::trim_ascii);
        let Some(first) = values.next() else { return Ok(None) };
        for other in values {
            if other != first || self.request.headers(name).nth(1).is_some() {
                return Err(Repeated);
            }
        }
        Ok(Some(first).filter(|value| !value.is_empty()))
    }

    /// `Ok(None)` if the request lacks this part, so that its address has to stand in.
    fn value(&self, part: &'a Part) -> Result<Option<Cow<'a, [u8]>>, Repeated> {
        Ok(match part {
            Part::Ip | Part::Account => None,
            Part::Global => Some(Cow::from(&[])),
            Part::ApiKey => self.api_key()?,
            Part::Header(name) => match self.header_value(name)? {
                Some(header) if name == authorization::HEADER => {
                    Some(authorization::for_counting(header).ok_or(Repeated)?)
                }
                value => value.map(Cow::from),
            },
            Part::Query(name) => unanimous(request::query_values(self.request, name))?,
            Part::Cookie(name) => self.cookie_values(name)?.into_iter().next(),
            Part::Claim(name) => self.request.claim(name),
            Part::ClientCert => self.request.certificate().map(Cow::from),
        })
    }

    /// Passes `each` every value that the request has for a part, for conditions. Returns false if the part
    /// may count as absent whatever its values are, as with a certificate that is unverified.
    pub(super) fn read_every_value(&self, part: &Part, each: &mut dyn FnMut(&[u8])) -> bool {
        let request = self.request;
        match part {
            Part::Ip | Part::Account | Part::Global => {}
            Part::ApiKey => self.read_every_api_key(each),
            Part::Header(name) => {
                self.read_every_header(name, each);
                // A proxy in front may remove a header from clients' requests, and miss its other spellings.
                return request.headers(name).next().is_some();
            }
            Part::Query(name) => {
                request::query_values(request, name).for_each(|value| each(&value))
            }
            Part::Cookie(name) => {
                request::cookie_values(request, name).for_each(|value| each(&value));
            }
            Part::Claim(name) => request.claim(name).into_iter().for_each(|value| each(&value)),
            Part::ClientCert => {
                request.presented_certificate().into_iter().for_each(each);
                return request.certificate().is_some();
            }
        }
        true
    }

    fn read_every_header(&self, name: &str, each: &mut dyn FnMut(&[u8])) {
        for value in self.request.headers_in_any_spelling(name) {
            if name == authorization::HEADER {
                each(&authorization::usual_spelling(value));
            } else {
                each(value.trim_ascii());
            }
        }
    }

    fn read_every_api_key(&self, each: &mut dyn FnMut(&[u8])) {
        if let Ok(key) = self.api_key() {
            return key.into_iter().for_each(|key| each(&key));
        }
        match &self.config.api_key {
            ApiKeySource::Header(name) => self.read_every_header(name, each),
            ApiKeySource::Query(name) => {
                request::query_values(self.request, name).for_each(|key| each(&key));
            }
            ApiKeySource::Bearer => {
                let headers = self.request.headers(authorization::HEADER);
                let tokens = headers.flat_map(authorization::bearer_tokens);
                tokens.for_each(|token| each(token.unwrap_or_default()));
            }
        }
    }

    /// The different values that the request has for a cookie. A browser sends two cookies of one name
    /// in good faith, and its user cannot help it.
    fn cookie_values(&self, name: &'a str) -> Result<Vec<Cow<'a, [u8]>>, Repeated> {
        let mut values = Vec::new();
        for value in request::cookie_values(self.request, name).filter(|value| !value.is_empty()) {
            if !values.contains(&value) {
                values.push(value);
            }
            if values.len() > MAX_READINGS {
                return Err(Repeated);
            }
        }
        Ok(values)
    }

    /// Replaces `subject` with bytes that differ exactly when the counter does, leaving out the account.
    /// Where cookies let an origin read the key in several ways, `reading` picks one, from 0. If a part
    /// is repeated, `subject` is still whole, with the address in that part's place.
    pub fn subject(
        &self,
        key: &'a Key,
        mut reading: usize,
        subject: &mut Vec<u8>,
    ) -> Result<KeyReading, Repeated> {
        subject.clear();
        let (mut found, mut is_repeated) = (KeyReading { is_verified: true, readings: 1 }, false);
        for part in &key.parts {
            let value = match part {
                Part::Account => continue,
                Part::Cookie(name) => self.cookie_values(name).map(|values| {
                    let choices = values.len().max(1);
                    let chosen = values.into_iter().nth(reading % choices);
                    (reading, found.readings) = (reading / choices, found.readings * choices);
                    chosen
                }),
                _ => self.value(part),
            };
            is_repeated |= value.is_err();
            // Each form has its own first byte, so no header can pose as an address.
            if let Ok(Some(text)) = value {
                push_text(&text, subject);
            } else {
                found.is_verified &= self.address().is_some();
                push_address(self.address(), key.prefixes, subject);
            }
        }
        if is_repeated || found.readings > MAX_READINGS { Err(Repeated) } else { Ok(found) }
    }

    /// Names the counted client for an access log. What could be a secret appears only as the
    /// start of its SHA-256.
    pub fn label(&self, key: &'a Key, account: Option<Account>) -> String {
        let labels = key.parts.iter().map(|part| match (part, self.value(part).ok().flatten()) {
            (Part::Global, _) => part.to_string(),
            (Part::Account, _) if let Some(account) = account => self.account_label(account),
            (Part::Claim(_) | Part::ClientCert, Some(value)) => {
                format!("{part}={}", loggable(&value))
            }
            (_, Some(value)) => format!("{part}#{}", short_hex(&key_hash(&value))),
            (_, None) => address_label(self.network(key)),
        });
        labels.collect::<Vec<_>>().join(",")
    }

    /// A proxy knows an account's name only from a token.
    pub(crate) fn account_label(&self, account: Account) -> String {
        match self
            .config
            .plans
            .identity
            .as_ref()
            .and_then(|claims| self.request.claim(&claims.account))
        {
            Some(name) => format!("account={}", loggable(&name)),
            None => account_label(account.id),
        }
    }

    fn network(&self, key: &Key) -> Option<IpNet> {
        self.address().map(|address| key.prefixes.group(address))
    }
}

fn single<'v>(
    mut values: impl Iterator<Item = Cow<'v, [u8]>>,
) -> Result<Option<Cow<'v, [u8]>>, Repeated> {
    let first = values.next().filter(|value| !value.is_empty());
    values.next().map_or(Ok(first), |_| Err(Repeated))
}

fn unanimous<'v>(
    values: impl Iterator<Item = Cow<'v, [u8]>>,
) -> Result<Option<Cow<'v, [u8]>>, Repeated> {
    let mut values = values.filter(|value| !value.is_empty());
    let first = values.next();
    if values.all(|other| Some(other) == first) { Ok(first) } else { Err(Repeated) }
}
