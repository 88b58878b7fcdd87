//! Who a policy counts: the parts of a request that name one counter.

use core::fmt::{self, Write};
use core::net::IpAddr;

use ipnet::IpNet;

use crate::account::{AccountId, Subject, subject_hash};
use crate::prelude::*;
use crate::request::address::Prefixes;
use crate::request::authorization;
use crate::request::body::FieldName;
use crate::request::route::PathReader;

/// The header in which the usage page's form sends a key. It works at `usage_path` alone, so that a key
/// which the API takes only from the query never has to enter a URL.
pub const USAGE_KEY_HEADER: &str = "x-levee-usage-key";

/// New parts go at the end. The order of a key's parts is in the hash under which its usage is stored.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Ip,
    Account,
    ApiKey,
    Header(String),
    Query(String),
    Cookie(String),
    Claim(String),
    ClientCert,
    Global,
    Path,
    /// The segment that `{NAME}` matched in the policy's route.
    PathSegment(String),
    /// A field of the body, which frameworks also take from the query.
    Body(FieldName),
    /// One WebSocket.
    Connection,
}

impl Part {
    pub fn is_in_body(&self) -> bool {
        matches!(self, Part::Body(_))
    }

    pub fn is_in_path(&self) -> bool {
        matches!(self, Part::Path | Part::PathSegment(_))
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Part::Ip => f.write_str("ip"),
            Part::Account => f.write_str("account"),
            Part::ApiKey => f.write_str("api_key"),
            Part::Header(name) => write!(f, "header:{name}"),
            Part::Query(name) => write!(f, "query:{name}"),
            Part::Cookie(name) => write!(f, "cookie:{name}"),
            Part::Claim(name) => write!(f, "claim:{name}"),
            Part::ClientCert => f.write_str("client_cert"),
            Part::Global => f.write_str("global"),
            Part::Connection => f.write_str("connection"),
            Part::Path => f.write_str("path"),
            Part::PathSegment(name) => write!(f, "path:{name}"),
            Part::Body(name) => write!(f, "body:{}", name.as_str()),
        }
    }
}

/// A place where requests carry their API key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ApiKeySource {
    Header(String),
    Query(String),
    Bearer,
    /// The user name of Basic credentials, or their password if the name is empty.
    Basic,
}

impl ApiKeySource {
    /// The header that holds the key, if one does.
    pub fn header(&self) -> Option<&str> {
        match self {
            ApiKeySource::Header(name) => Some(name),
            ApiKeySource::Bearer | ApiKeySource::Basic => Some(authorization::HEADER),
            ApiKeySource::Query(_) => None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Key {
    /// Sorted, so that their order in the file does not matter.
    pub parts: Vec<Part>,
    pub prefixes: Prefixes,
    /// Whether values are trimmed, and their letter case is folded.
    pub ignores_case: bool,
    /// Whether the policy turns that off for fields of the body, which have it by default.
    pub keeps_case_in_body: bool,
    /// Has the policy's routes only if a part is in the path.
    pub path_reader: PathReader,
}

impl Key {
    pub fn ignores_case_of(&self, part: &Part) -> bool {
        if part.is_in_body() { !self.keeps_case_in_body } else { self.ignores_case }
    }

    pub fn reads_path(&self) -> bool {
        self.parts.iter().any(Part::is_in_path)
    }

    /// What a log may show of a path. One that names a counter may hold a secret, so its route stands in.
    pub(crate) fn loggable_path<'a>(&'a self, path: &'a [u8]) -> &'a [u8] {
        if self.reads_path() { self.path_reader.route(path).as_bytes() } else { path }
    }

    /// The `parts` of a claim, if they follow from this much and need no request.
    pub fn parts_at(&self, address: Option<IpAddr>) -> Option<Option<Subject>> {
        let mut subject = Vec::new();
        for part in &self.parts {
            match part {
                Part::Account => {}
                Part::Global => push_text(b"", &mut subject),
                Part::Ip => push_address(Some(address?), self.prefixes, &mut subject),
                _ => return None,
            }
        }
        Some((!subject.is_empty()).then(|| subject_hash(&subject)))
    }
}

pub(crate) fn push_text(text: &[u8], subject: &mut Vec<u8>) {
    subject.push(b't');
    subject.extend_from_slice(&(text.len() as u32).to_le_bytes());
    subject.extend_from_slice(text);
}

pub(crate) fn push_address(address: Option<IpAddr>, prefixes: Prefixes, subject: &mut Vec<u8>) {
    match address.map(|address| prefixes.mask(address)) {
        Some(IpAddr::V4(v4)) => {
            let [a, b, c, d] = v4.octets();
            subject.extend([4, a, b, c, d]);
        }
        Some(IpAddr::V6(v6)) => {
            subject.push(6);
            subject.extend(v6.octets());
        }
        None => subject.push(b'?'),
    }
}

pub fn address_label(network: Option<IpNet>) -> String {
    match network {
        Some(one) if one.prefix_len() == one.max_prefix_len() => one.addr().to_string(),
        Some(network) => network.to_string(),
        None => "unverified".into(),
    }
}

/// Escapes whatever could end a field or a line in a log.
pub(crate) fn loggable(value: &[u8]) -> impl fmt::Display {
    const UNSAFE: &percent_encoding::AsciiSet =
        &percent_encoding::CONTROLS.add(b' ').add(b'"').add(b'\\').add(b',').add(b'%');
    percent_encoding::percent_encode(value.get(..256).unwrap_or(value), UNSAFE)
}

pub fn account_label(account: AccountId) -> String {
    format!("account#{}", short_hex(&account.0))
}

pub(crate) fn short_hex(hash: &[u8]) -> String {
    hex(hash.get(..4).unwrap_or(hash))
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut hex, byte| {
        let _ = write!(hex, "{byte:02x}");
        hex
    })
}
