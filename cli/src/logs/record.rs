//! One logged request, in the form in which it is sorted and replayed.

use std::borrow::Cow;
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub type Text<'a> = Cow<'a, str>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Record<'a> {
    /// When the request arrived, since the Unix epoch.
    pub time: Duration,
    pub peer: IpAddr,
    #[serde(borrow)]
    pub method: Text<'a>,
    /// The host is empty if the log does not have it.
    #[serde(borrow)]
    pub host: Text<'a>,
    #[serde(borrow)]
    pub path: Text<'a>,
    #[serde(borrow)]
    pub headers: Vec<Header<'a>>,
    pub status: u16,
    pub duration: Duration,
    #[serde(borrow)]
    pub response_headers: Vec<Header<'a>>,
    /// Few logs have any, so they are kept apart from what every line has to fill in.
    #[serde(borrow)]
    pub bodies: Option<Box<Bodies<'a>>>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Bodies<'a> {
    #[serde(borrow)]
    pub request: Option<Body<'a>>,
    #[serde(borrow)]
    pub response: Option<Body<'a>>,
}

/// A body, as a log or a scenario gives it.
#[derive(Debug, Serialize, Deserialize)]
pub enum Body<'a> {
    /// It was written as a string, which holds the body itself.
    Text(#[serde(borrow)] Text<'a>),
    /// It was written as any other JSON value.
    Json(#[serde(borrow)] Text<'a>),
}

/// A request header. Its name is in lower case.
#[derive(Debug, Serialize, Deserialize)]
pub struct Header<'a> {
    #[serde(borrow)]
    pub name: Text<'a>,
    #[serde(borrow)]
    pub value: Text<'a>,
}

/// Formats a time since the Unix epoch, to the second and in UTC.
pub fn moment(time: Duration) -> String {
    jiff::Timestamp::from_second(time.as_secs().cast_signed())
        .map_or_else(|_| "?".into(), |time| time.to_string())
}
