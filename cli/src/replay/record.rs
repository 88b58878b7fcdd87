//! One logged request.

use std::borrow::Cow;
use std::net::IpAddr;
use std::time::Duration;

use levee_host_test::Request;
use serde::{Deserialize, Serialize};

pub type Text<'a> = Cow<'a, str>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Record<'a> {
    /// When the request arrived, since the Unix epoch.
    pub time: Duration,
    pub peer: IpAddr,
    #[serde(borrow)]
    pub method: Text<'a>,
    #[serde(borrow)]
    pub host: Text<'a>,
    #[serde(borrow)]
    pub path: Text<'a>,
    pub headers: Vec<(Text<'a>, Text<'a>)>,
    pub status: u16,
    pub duration: Duration,
    pub response_headers: Vec<(Text<'a>, Text<'a>)>,
}

impl Record<'_> {
    pub fn to_request(&self) -> Request {
        let mut request =
            Request::new(&self.method, &*self.path).origin_status(self.status).takes(self.duration);
        request.peer = Some(self.peer);
        if !self.host.is_empty() {
            request = request.host(&*self.host);
        }
        for (name, value) in &self.headers {
            request = match name.eq_ignore_ascii_case("host") {
                true if self.host.is_empty() => request.host(&**value),
                true => request,
                false => request.header(name, &**value),
            };
        }
        self.response_headers
            .iter()
            .fold(request, |request, (name, value)| request.origin_header(name, &**value))
    }
}
