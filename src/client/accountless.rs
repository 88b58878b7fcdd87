//! Rations the room for unreported usage among callers without a known account. Anyone can make such
//! counters, by sending from new addresses or by inventing keys.

use core::net::IpAddr;

use hashbrown::{HashMap, HashSet};

use crate::request::address::Prefixes;
use crate::wire::CounterRef;

/// The counters that all such callers together get at one worker, so that they cannot crowd out accounts.
const MAX_COUNTERS: usize = 25_000;
/// From this many counters on, room is scarce, and one address must not crowd out the keys of others.
const SCARCE_FROM: usize = MAX_COUNTERS / 2;
/// The counters that an address then gets for keys that were never looked up.
const MAX_KEYED_COUNTERS: usize = 1_000;

/// `None` stands for all addresses that cannot be trusted.
type Network = Option<IpAddr>;

pub enum Room {
    Enough,
    /// Its address has had its share of counters for keys.
    NotForKey,
    None,
}

/// The counters without an account that have had unreported usage lately. Some may have been reported since.
#[derive(Default)]
pub struct Accountless {
    counters: HashSet<CounterRef>,
    /// How many of each network's counters name a key.
    keyed: HashMap<Network, usize>,
}

impl Accountless {
    pub fn names_keys(&self) -> bool {
        !self.keyed.is_empty()
    }

    /// `unreported` is how many counters of any kind the worker holds now.
    pub fn room_for(&self, counter: &CounterRef, unreported: usize) -> Room {
        let held = self.counters.len().min(unreported);
        let has_account = counter.principal.credential.account().is_some();
        if has_account || held < SCARCE_FROM || self.counters.contains(counter) {
            return Room::Enough;
        }
        let keyed = keyed_network(counter).and_then(|network| self.keyed.get(&network));
        if held >= MAX_COUNTERS {
            Room::None
        } else if keyed.is_some_and(|keyed| *keyed >= MAX_KEYED_COUNTERS) {
            Room::NotForKey
        } else {
            Room::Enough
        }
    }

    /// Takes any counter, and passes over those of accounts.
    pub fn add(&mut self, counter: CounterRef) {
        if counter.principal.credential.account().is_none()
            && self.counters.insert(counter)
            && let Some(network) = keyed_network(&counter)
        {
            *self.keyed.entry(network).or_default() += 1;
        }
    }
}

/// The network that a counter's caller is in, if the counter names a key.
fn keyed_network(counter: &CounterRef) -> Option<Network> {
    let network = counter.principal.address.map(|address| Prefixes::default().mask(address));
    counter.principal.credential.key().map(|_| network)
}
