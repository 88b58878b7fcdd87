//! Tracks whether a connection has shown the token. An unauthenticated client gets less idle time
//! and fewer requests.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{Notify, OwnedSemaphorePermit};
use tokio::time::Instant;

use super::pool::{Activity, Membership, Pool};
use crate::frontend::http::IO_TIMEOUT;
use crate::locked;

/// Longer than the hour after which Envoy closes an idle connection by default, so that
/// no call meets a connection that is just being closed from here.
const AUTHENTICATED_IDLE: Duration = Duration::from_secs(3_700);
/// Health checks and scrapes carry no token. They often come a minute apart, and this is no
/// multiple of that, so that none meets a connection that is just being closed.
const UNAUTHENTICATED_IDLE: Duration = Duration::from_secs(140);

/// A connection without the token is asked to close after this many requests, and is cut off after
/// twice as many. An HTTP/2 client that reads nothing could otherwise make the limiter hold a
/// response for each of its 1,024 streams.
const UNAUTHENTICATED_REQUESTS: u32 = 32;

/// The other end of one connection.
pub struct Peer {
    activity: Arc<Activity>,
    state: Mutex<State>,
    authenticated_pool: Arc<Pool>,
    drain: Notify,
}

enum State {
    Unauthenticated { requests: u32, _place: Membership, _file: OwnedSemaphorePermit },
    Authenticated { _place: Membership },
}

/// What becomes of a request, and of its connection.
#[derive(PartialEq, Eq)]
pub enum Admission {
    Serve,
    ServeAndClose,
    CutOff,
}

impl Peer {
    /// `file` is given back when the connection authenticates or has closed.
    pub fn new(
        unauthenticated_pool: &Arc<Pool>,
        authenticated_pool: &Arc<Pool>,
        file: OwnedSemaphorePermit,
    ) -> Peer {
        let activity = Activity::new();
        let place = unauthenticated_pool.join(&activity);
        Peer {
            activity,
            state: Mutex::new(State::Unauthenticated { requests: 0, _place: place, _file: file }),
            authenticated_pool: Arc::clone(authenticated_pool),
            drain: Notify::new(),
        }
    }

    /// Call this for the head of each request. `authenticates` is asked only until it has once held.
    pub fn admit(&self, authenticates: impl FnOnce() -> bool) -> Admission {
        self.activity.note_request();
        let mut state = locked(&self.state);
        let State::Unauthenticated { requests, .. } = &mut *state else { return Admission::Serve };
        if authenticates() {
            *state = State::Authenticated { _place: self.authenticated_pool.join(&self.activity) };
            return Admission::Serve;
        }
        *requests += 1;
        if *requests < UNAUTHENTICATED_REQUESTS {
            Admission::Serve
        } else if *requests <= 2 * UNAUTHENTICATED_REQUESTS {
            self.drain.notify_one();
            Admission::ServeAndClose
        } else {
            self.activity.close();
            Admission::CutOff
        }
    }

    pub fn is_authenticated(&self) -> bool {
        matches!(*locked(&self.state), State::Authenticated { .. })
    }

    /// Returns once the connection should close after its open requests.
    pub async fn should_drain(&self) {
        self.drain.notified().await;
    }

    /// Returns once the connection must close at once: it has been idle too long, or has lost its place.
    pub async fn must_close(&self) {
        while Instant::now() < self.deadline() {
            tokio::select! {
                () = self.activity.closed() => return,
                () = tokio::time::sleep_until(self.deadline()) => {}
            }
        }
    }

    /// When the head of the next request must be whole. For the first, that includes any TLS handshake.
    fn deadline(&self) -> Instant {
        let allowed = match *locked(&self.state) {
            State::Unauthenticated { requests: 0, .. } => IO_TIMEOUT,
            State::Unauthenticated { .. } => UNAUTHENTICATED_IDLE,
            State::Authenticated { .. } => AUTHENTICATED_IDLE,
        };
        self.activity.idle_since() + allowed
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::Semaphore;

    use super::*;

    /// How long a connection stays open after one request.
    fn idle_lifetime(has_token: bool) -> Duration {
        let pool = || Pool::new(1, String::new());
        let file = Arc::new(Semaphore::new(1)).try_acquire_owned().unwrap();
        let (peer, began) = (Peer::new(&pool(), &pool(), file), Instant::now());
        peer.admit(|| has_token);
        peer.deadline() - began
    }

    #[test]
    fn only_a_connection_with_the_token_outlasts_envoy_s_idle_hour() {
        assert!((3_660..7_200).contains(&idle_lifetime(true).as_secs()));
        assert!((61..300).contains(&idle_lifetime(false).as_secs()));
    }
}
