//! Closes the connections of blocked peers, by the policy file of the HTTP filter with the same name.
//!
//! A listener filter does that before Envoy has built a connection, but never sees one end. So under
//! `connections.concurrent` it leaves the work to a network filter.

use std::cell::Cell;
use std::sync::Arc;

use levee::adapter::Peer;
use levee::worker::{Event, Step};

use crate::abi::Waker;
use crate::lane::{Lane, Ticket};
use crate::plugin::Plugin;

#[derive(Clone)]
pub struct ConnectionFilter {
    name: Arc<[u8]>,
    sees_ends: bool,
}

impl ConnectionFilter {
    pub fn in_listener(name: &[u8]) -> ConnectionFilter {
        ConnectionFilter { name: name.into(), sees_ends: false }
    }

    pub fn in_filter_chain(name: &[u8]) -> ConnectionFilter {
        ConnectionFilter { name: name.into(), sees_ends: true }
    }
}

/// It frees its permit when dropped.
pub struct Connection {
    filter: ConnectionFilter,
    permit: Cell<Option<(Arc<Lane>, Ticket)>>,
}

impl Connection {
    pub fn new(filter: &ConnectionFilter) -> Connection {
        Connection { filter: filter.clone(), permit: Cell::new(None) }
    }

    /// Returns whether the connection stays open.
    pub fn accept(&self, worker: usize, peer: Vec<u8>) -> bool {
        let plugin = Plugin::newest(&self.filter.name).filter(|plugin| {
            let config = plugin.config();
            config.uses_connection_filter()
                && config.connections.concurrent.is_some() == self.filter.sees_ends
        });
        let Some(lane) = plugin.as_ref().and_then(|plugin| plugin.lane(worker)) else {
            return true;
        };
        let handled = lane.handle(None, Event::Connection, &Peer(peer), Waker::default);
        handled.is_none_or(|handled| {
            self.permit.set(handled.ticket.map(|ticket| (Arc::clone(lane), ticket)));
            handled.step != Step::Close
        })
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if let Some((lane, ticket)) = self.permit.take() {
            lane.handle(Some(ticket), Event::End, &Peer(Vec::new()), Waker::default);
        }
    }
}
