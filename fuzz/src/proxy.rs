//! The least of a host that takes the core through a request.

use std::borrow::Cow;

use levee::local::{Table, Unshared};
use levee::worker::{Action, Event, Setup};
use levee::{Config, Millis, StreamId, Timestamp, Worker};

pub struct Request<'a> {
    source: &'a [u8],
    path: &'a [u8],
    /// The value of every other header, and of every claim.
    text: &'a [u8],
}

impl<'a> Request<'a> {
    pub fn of(source: &'a [u8], path: &'a [u8], text: &'a [u8]) -> Request<'a> {
        Request { source, path, text }
    }
}

impl levee::Request for Request<'_> {
    fn source_address(&self) -> Option<&[u8]> {
        Some(self.source)
    }

    fn headers(&self, name: &str) -> impl DoubleEndedIterator<Item = &[u8]> + Clone {
        std::iter::once(if name == ":path" { self.path } else { self.text })
    }

    fn claim(&self, _: &str) -> Option<Cow<'_, [u8]>> {
        Some(self.text.into())
    }

    fn certificate(&self) -> Option<&[u8]> {
        Some(self.text)
    }
}

impl levee::Response for Request<'_> {
    fn status(&self) -> Option<u16> {
        Some(401)
    }

    fn response_header(&self, _: &str) -> Option<Vec<u8>> {
        None
    }

    fn trailer(&self, _: &str) -> Option<Vec<u8>> {
        Some(b"16".into())
    }

    fn take_trailer(&self, _: &str) -> Option<Vec<u8>> {
        Some(b"4e9".into())
    }

    fn take_header(&self, _: &str) -> Option<Vec<u8>> {
        Some(b"4e9".into())
    }

    fn set_header(&self, _: &str, _: &str) {}
}

impl levee::Stream for Request<'_> {
    fn is_end(&self) -> bool {
        true
    }

    fn chunk(&self) -> Vec<u8> {
        Vec::new()
    }

    fn replace_chunk(&self, _: &[u8]) {}

    fn set_request_header(&self, _: &str, _: &str) {}
    fn remove_request_header(&self, _: &str) {}
    fn set_log_field(&self, _: &str, _: &str) {}
}

pub struct Proxy {
    worker: Worker<Table<Unshared>>,
    now: Timestamp,
}

impl Proxy {
    pub fn new(config: Config, file: &[u8]) -> Proxy {
        let now = crate::NOW;
        let table = Table::open(Unshared::default(), b"", config.slots, [7; 16], now).unwrap();
        let setup = Setup {
            random: 0,
            reports_as: Some("proxy".into()),
            fetches_rules: true,
            is_transient: false,
            now,
        };
        Proxy { worker: Worker::new(config, file, table, setup), now }
    }

    /// `reply` is what the limiter says to each of the first few calls after every event.
    pub fn serve(&mut self, request: &Request, reply: &[u8]) {
        let now = self.now;
        for event in [
            Event::RequestHeaders,
            Event::Woken,
            Event::ResponseHeaders,
            Event::ResponseTrailers,
            Event::End,
        ] {
            self.worker.handle(StreamId(1), event, request, || now);
            self.worker.handle_timeout(now);
            for _ in 0..3 {
                let actions: Vec<Action> =
                    std::iter::from_fn(|| self.worker.poll_action()).collect();
                for action in actions {
                    if let Action::Call(call) = action {
                        self.worker.handle_reply(call.id, Ok(reply), now);
                    }
                }
            }
        }
        self.now = now + Millis(300);
    }
}
