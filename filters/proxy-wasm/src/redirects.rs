//! Follows a request through Envoy's internal redirects, so that it is counted once.
//!
//! To follow the origin's redirect, Envoy ends the stream without a response and at once starts another,
//! which runs the filters again. The new stream takes the old one's place in the worker.

use rustc_hash::FxBuildHasher;

use crate::host;
use crate::request::ByStream;

/// Only Envoy's router sets this, so a client cannot pose as a redirect.
const REDIRECTS_SO_FAR: &[u8] = b"filter_state\0num_internal_redirects";

/// A stream that carries on an earlier one.
struct Successor {
    /// The id that the worker knows the request by.
    original: u32,
    redirects: Vec<u8>,
}

pub struct Redirects {
    /// The stream that last had a response. Most end right after that, and were plainly not
    /// redirected, which spares a call into the host.
    last_responded: u32,
    /// The requests whose streams have ended in a redirect, until their new streams start.
    ended: Vec<u32>,
    successors: ByStream<Successor>,
}

impl Redirects {
    pub const fn new() -> Redirects {
        Redirects {
            last_responded: 0,
            ended: Vec::new(),
            successors: ByStream::with_hasher(FxBuildHasher),
        }
    }

    /// Notes that a stream is past being redirected, and returns the id that the worker knows it by.
    pub fn on_response(&mut self, stream: u32) -> u32 {
        self.last_responded = stream;
        self.successors.get(&stream).map_or(stream, |successor| successor.original)
    }

    /// The id of the request that has ended with the current stream. `None` if it goes on in another.
    pub fn on_end(&mut self, stream: u32) -> Option<u32> {
        let successor = self.successors.remove(&stream);
        let (original, redirects) =
            successor.map_or((stream, None), |known| (known.original, Some(known.redirects)));
        if stream != self.last_responded && redirects_so_far() != redirects {
            self.ended.push(original);
            return None;
        }
        Some(original)
    }

    /// Whether the current stream, which is new, carries on a request that has been counted. `is_own`
    /// picks that request if several filters have had one.
    pub fn resumes(&mut self, stream: u32, is_own: impl Fn(u32) -> bool) -> bool {
        let Some(index) = self.ended.iter().position(|original| is_own(*original)) else {
            return false;
        };
        let Some(redirects) = redirects_so_far() else { return false };
        self.successors
            .insert(stream, Successor { original: self.ended.swap_remove(index), redirects });
        true
    }

    /// A request that ended in a redirect whose new stream has not reached this filter.
    pub fn take_unresumed(&mut self) -> Option<u32> {
        self.ended.pop()
    }
}

/// For the current stream. Envoy sets the count to 0 for a redirect that it then declines to follow.
fn redirects_so_far() -> Option<Vec<u8>> {
    host::property(REDIRECTS_SO_FAR).filter(|count| count != b"0")
}
