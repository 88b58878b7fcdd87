//! Reads the parts of a request that tell who sent it.

mod api_key;

use alloc::borrow::Cow;
use core::cell::OnceCell;
use core::net::IpAddr;

use ipnet::IpNet;

use super::BodyFields;
use crate::Config;
use crate::account::{Account, key_hash};
use crate::hash::stable_hash;
use crate::prelude::*;
use crate::request::key::{
    Key, Part, account_label, address_label, loggable, push_address, push_text, short_hex,
};
use crate::request::letter_case::trimmed_and_folded;
use crate::request::{self, Request, authorization, route};

/// The request carries a key twice. The origin might read either copy, so neither can be counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Repeated;

/// The most counters that one request is counted under for one policy. Browsers rarely send more than
/// two cookies of one name: the site's own, and its parent domain's. A path has no more readings than this.
const MAX_READINGS: usize = 4;

/// What reading a request's key has found out.
#[derive(Clone, Copy)]
pub struct KeyReading {
    /// Whether the subject is free of any unverified address.
    pub is_verified: bool,
    /// In how many ways an origin could read the key.
    pub readings: usize,
}

/// A hash of what a request has for some parts, leaving out the account.
#[derive(Clone, Copy)]
pub(crate) struct Fingerprint {
    /// It is never 0.
    pub hash: u64,
    /// Whether the request has them all. Otherwise its address has stood in.
    pub is_whole: bool,
}

/// What a request has for one part of a key.
enum Values<'a> {
    /// Its address has to stand in.
    Missing,
    Only(Cow<'a, [u8]>),
    /// The request is counted under each.
    Several(Vec<Cow<'a, [u8]>>),
}

impl<'a> Values<'a> {
    /// Keeps each value that is not empty once. More than `most` of them are a repeated key.
    fn distinct(
        values: impl Iterator<Item = Cow<'a, [u8]>>,
        most: usize,
    ) -> Result<Values<'a>, Repeated> {
        let mut values = values.filter(|value| !value.is_empty());
        let Some(first) = values.next() else { return Ok(Values::Missing) };
        let mut all = Vec::new();
        for value in values {
            if value != first && !all.contains(&value) {
                all.push(value);
            }
            if 1 + all.len() > most {
                return Err(Repeated);
            }
        }
        if all.is_empty() {
            return Ok(Values::Only(first));
        }
        all.insert(0, first);
        Ok(Values::Several(all))
    }

    fn into_first(self) -> Option<Cow<'a, [u8]>> {
        match self {
            Values::Missing => None,
            Values::Only(value) => Some(value),
            Values::Several(values) => values.into_iter().next(),
        }
    }
}

/// A request under a policy file, with its address worked out at most once.
pub struct Caller<'a, R> {
    pub request: &'a R,
    config: &'a Config,
    address: OnceCell<Option<IpAddr>>,
    /// `None` until the body has been read.
    body: Option<&'a BodyFields<'a>>,
    /// For a handshake, the number of its WebSocket.
    socket: Option<u64>,
}

impl<'a, R: Request> Caller<'a, R> {
    pub fn new(request: &'a R, config: &'a Config) -> Caller<'a, R> {
        Caller { request, config, address: OnceCell::new(), body: None, socket: None }
    }

    pub(crate) fn with_body(self, fields: &'a BodyFields<'a>) -> Caller<'a, R> {
        Caller { body: Some(fields), ..self }
    }

    pub(crate) fn on_socket(self, number: u64) -> Caller<'a, R> {
        Caller { socket: Some(number), ..self }
    }

    pub(crate) fn config(&self) -> &'a Config {
        self.config
    }

    /// Whether the part is in a body that has yet to be read.
    pub(super) fn has_yet_to_read(&self, part: &Part) -> bool {
        part.is_in_body() && self.body.is_none()
    }

    /// `None` if the address is missing or may be forged.
    pub fn address(&self) -> Option<IpAddr> {
        *self.address.get_or_init(|| self.config.client_ip.resolve(self.request))
    }

    /// The address, if anything has asked for it.
    pub fn address_if_used(&self) -> Option<Option<IpAddr>> {
        self.address.get().copied()
    }

    pub(crate) fn is_for_usage_page(&self) -> bool {
        let usage_path = self.config.usage_path.as_ref();
        usage_path.is_some_and(|path| path.as_bytes() == request::path(self.request))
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

    /// The different values that an origin could read for one part of a key.
    fn values(&self, key: &Key, part: &'a Part) -> Result<Values<'a>, Repeated> {
        let ignores_case = key.ignores_case_of(part);
        let spelled = |value: Cow<'a, [u8]>| match part {
            _ if !ignores_case => value,
            Part::Cookie(_) => trimmed_and_folded(&with_spaces(&value)).into(),
            _ => trimmed_and_folded(&value).into(),
        };
        let path = || request::path(self.request);
        let only = match part {
            Part::Ip | Part::Account => None,
            Part::Global => return Ok(Values::Only(Cow::from(&[]))),
            Part::Connection => {
                return Ok(Values::Only(
                    self.socket.unwrap_or_default().to_le_bytes().to_vec().into(),
                ));
            }
            Part::ApiKey => self.api_key()?,
            Part::Header(name) => match self.header_value(name)? {
                Some(header) if name == authorization::HEADER => {
                    Some(authorization::for_counting(header).ok_or(Repeated)?)
                }
                value => value.map(Cow::from),
            },
            Part::Body(name) => self.body.and_then(|body| body.get(name)).map(Cow::from),
            Part::Claim(name) => self.request.claim(name),
            Part::ClientCert => self.request.certificate().map(Cow::from),
            Part::Query(name) => {
                return Values::distinct(request::query_values(self.request, name).map(spelled), 1);
            }
            // A browser sends two cookies of one name in good faith, and its user cannot help it.
            Part::Cookie(name) => {
                let cookies = request::cookie_values(self.request, name);
                return Values::distinct(cookies.map(spelled), MAX_READINGS);
            }
            Part::Path => {
                let paths = key.path_reader.paths(path()).into_iter();
                return Values::distinct(paths.map(Cow::from).map(spelled), MAX_READINGS);
            }
            Part::PathSegment(name) => {
                let segments = key.path_reader.segments(name, path()).into_iter();
                return Values::distinct(segments.map(Cow::from).map(spelled), MAX_READINGS);
            }
        };
        Ok(match only.map(spelled) {
            Some(value) if !(ignores_case && value.is_empty()) => Values::Only(value),
            _ => Values::Missing,
        })
    }

    /// Passes `each` every value that the request has for a part, for conditions. Returns false if the part
    /// may count as absent whatever its values are, as with a certificate that is unverified.
    pub(super) fn read_every_value(&self, part: &Part, each: &mut dyn FnMut(&[u8])) -> bool {
        let request = self.request;
        match part {
            // A segment depends on the policy's routes, so it is read for each condition that names it.
            Part::Ip | Part::Account | Part::Global | Part::Connection | Part::PathSegment(_) => {}
            Part::Path => {
                route::every_path(request::path(request)).iter().for_each(|path| each(path))
            }
            Part::ApiKey => self.read_every_api_key(each),
            Part::Body(name) => {
                let value = self.body.and_then(|body| body.get(name));
                value.map(<[u8]>::trim_ascii).into_iter().for_each(each);
            }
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

    /// Replaces `subject` with bytes that differ exactly when the counter does, leaving out the account.
    /// Where an origin could read a cookie or the path in several ways, `reading` picks one, from 0. If a
    /// part is repeated, `subject` is still whole, with the address in that part's place.
    pub fn subject(
        &self,
        key: &'a Key,
        mut reading: usize,
        subject: &mut Vec<u8>,
    ) -> Result<KeyReading, Repeated> {
        subject.clear();
        let (mut found, mut is_repeated) = (KeyReading { is_verified: true, readings: 1 }, false);
        for part in &key.parts {
            if *part == Part::Account {
                continue;
            }
            let value = self.values(key, part).map(|values| match values {
                Values::Several(values) => {
                    let choices = values.len().max(1);
                    let chosen = values.into_iter().nth(reading % choices);
                    (reading, found.readings) = (reading / choices, found.readings * choices);
                    chosen
                }
                values => values.into_first(),
            });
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

    /// Where an origin could read a part in several ways, all of them together are one value.
    pub(crate) fn fingerprint(&self, key: &'a Key) -> Result<Fingerprint, Repeated> {
        let (mut bytes, mut is_whole) = (Vec::new(), true);
        for part in &key.parts {
            match self.values(key, part)? {
                Values::Only(value) => push_text(&value, &mut bytes),
                Values::Several(values) => {
                    values.iter().for_each(|value| push_text(value, &mut bytes))
                }
                Values::Missing if *part == Part::Account => is_whole = false,
                Values::Missing => {
                    is_whole &= *part == Part::Ip && self.address().is_some();
                    push_address(self.address(), key.prefixes, &mut bytes);
                }
            }
        }
        Ok(Fingerprint { hash: stable_hash(&[&bytes]) | 1, is_whole })
    }

    /// Names the counted client for an access log. What could be a secret appears only as the
    /// start of its SHA-256.
    pub fn label(&self, key: &'a Key, account: Option<Account>) -> String {
        let value = |part| self.values(key, part).ok()?.into_first();
        let labels = key.parts.iter().map(|part| match (part, value(part)) {
            // A user name is easy to guess from its hash, and a password may have been typed in its place.
            (Part::Global | Part::Body(_), _) => part.to_string(),
            // A socket's number means nothing to anybody, so its address stands for it.
            (Part::Connection, _) => address_label(self.network(key)),
            (Part::Account, _) if let Some(account) = account => self.account_label(account),
            (Part::Claim(_) | Part::ClientCert, Some(value)) => {
                format!("{part}={}", loggable(&value))
            }
            (_, Some(value)) => format!("{part}#{}", short_hex(&key_hash(&value))),
            (_, None) => address_label(self.network(key)),
        });
        labels.collect::<Vec<_>>().join(",")
    }

    /// Only a name from a token is shown. A worker does not always know the name behind an API key.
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

/// A cookie's value has a plus for each space, and trimming has to find those too.
fn with_spaces(cookie: &[u8]) -> Vec<u8> {
    cookie.iter().map(|&byte| if byte == b'+' { b' ' } else { byte }).collect()
}
