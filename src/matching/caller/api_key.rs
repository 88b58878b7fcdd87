//! Finds a request's API key in the places that the policy file names.

use alloc::borrow::Cow;

use super::{Caller, Repeated};
use crate::request::key::ApiKeySource;
use crate::request::{self, Request, authorization};

impl<'a, R: Request> Caller<'a, R> {
    pub fn has_key_header(&self) -> bool {
        self.config.api_key.iter().any(|source| {
            matches!(source, ApiKeySource::Header(name) if self.header_value(name) != Ok(None))
        })
    }

    pub fn api_key(&self) -> Result<Option<Cow<'a, [u8]>>, Repeated> {
        if let Some(key) = self.request.api_key().filter(|key| !key.is_empty()) {
            return Ok(Some(key.into()));
        }
        let mut found = None;
        for source in &self.config.api_key {
            let Some(key) = self.api_key_in(source)? else { continue };
            if found.as_ref().is_some_and(|earlier| *earlier != key) {
                return Err(Repeated);
            }
            found = Some(key);
        }
        if found.is_none() && self.is_for_usage_page() {
            return Ok(self.header_value(request::key::USAGE_KEY_HEADER)?.map(Cow::from));
        }
        Ok(found)
    }

    fn api_key_in(&self, source: &ApiKeySource) -> Result<Option<Cow<'a, [u8]>>, Repeated> {
        match source {
            ApiKeySource::Header(name) if name == authorization::HEADER => {
                Ok(self.header_value(name)?.map(authorization::usual_spelling))
            }
            ApiKeySource::Header(name) => Ok(self.header_value(name)?.map(Cow::from)),
            ApiKeySource::Query(name) => self.query_key(name),
            ApiKeySource::Bearer => self.bearer_key(),
            ApiKeySource::Basic => self.basic_key(),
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

    fn basic_key(&self) -> Result<Option<Cow<'a, [u8]>>, Repeated> {
        let headers = self.request.headers(authorization::HEADER);
        let mut readings = headers.clone().flat_map(authorization::basic_keys);
        let Some(key) = readings.next() else { return Ok(None) };
        if headers.count() > 1 || readings.any(|other| other != key) {
            return Err(Repeated);
        }
        Ok((!key.is_empty()).then(|| key.into()))
    }

    pub(super) fn read_every_api_key(&self, each: &mut dyn FnMut(&[u8])) {
        if let Ok(key) = self.api_key() {
            return key.into_iter().for_each(|key| each(&key));
        }
        let authorizations = || self.request.headers(authorization::HEADER);
        for source in &self.config.api_key {
            match source {
                ApiKeySource::Header(name) => self.read_every_header(name, each),
                ApiKeySource::Query(name) => {
                    request::query_values(self.request, name).for_each(|key| each(&key));
                }
                ApiKeySource::Bearer => {
                    let tokens = authorizations().flat_map(authorization::bearer_tokens);
                    tokens.for_each(|token| each(token.unwrap_or_default()));
                }
                ApiKeySource::Basic => {
                    authorizations().flat_map(authorization::basic_keys).for_each(|key| each(&key));
                }
            }
        }
    }
}

fn single<'v>(
    mut values: impl Iterator<Item = Cow<'v, [u8]>>,
) -> Result<Option<Cow<'v, [u8]>>, Repeated> {
    let first = values.next().filter(|value| !value.is_empty());
    values.next().map_or(Ok(first), |_| Err(Repeated))
}
