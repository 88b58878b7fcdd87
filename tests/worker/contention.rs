//! A worker whose swaps are lost to other workers.

use std::cell::{Cell, RefCell};

use levee::account::{Identity, KeyHash};
use levee::local::{
    CasResult, CounterId, CounterStore, Partition, SWAP_ATTEMPTS, StoredCounter, Table, Unshared,
};
use levee::{Millis, Timestamp};

use crate::proxy::Seen::{Continue, Status};
use crate::proxy::{FakeStream, Proxy, table};

const TWO_A_MINUTE: &str = r#"{"policies": [{"limit": 2, "window": "1m", "penalty": ["1h"]}]}"#;

/// A table that asks `is_lost` about each swap, by its number from 0.
struct Contested<F> {
    table: Table<Unshared>,
    swaps: Cell<usize>,
    is_lost: F,
}

impl<F: Fn(usize) -> bool> CounterStore for Contested<F> {
    type Version = <Table<Unshared> as CounterStore>::Version;

    fn swap(&self, version: Self::Version, counter: StoredCounter, now: Timestamp) -> CasResult {
        if (self.is_lost)(self.swaps.replace(self.swaps.get() + 1)) {
            return CasResult::Conflict;
        }
        self.table.swap(version, counter, now)
    }

    fn id_of(&self, partition: Partition, policy_identity: u64, subject: &[u8]) -> CounterId {
        self.table.id_of(partition, policy_identity, subject)
    }

    fn load(
        &self,
        id: CounterId,
        lifetime: impl Fn() -> Millis,
        now: Timestamp,
    ) -> (StoredCounter, Self::Version) {
        self.table.load(id, lifetime, now)
    }

    fn last_identity(&self, key: &KeyHash) -> Option<Identity> {
        self.table.last_identity(key)
    }

    fn remember_identity(&self, key: &KeyHash, identity: Identity, now: Timestamp) {
        self.table.remember_identity(key, identity, now);
    }

    fn is_first(&self, topic: &str, token: u64) -> bool {
        self.table.is_first(topic, token)
    }

    fn revise(&self, topic: &str, change: &mut dyn FnMut(&[u8]) -> Vec<u8>) {
        self.table.revise(topic, change);
    }

    fn published(&self, topic: &str) -> Vec<u8> {
        self.table.published(topic)
    }

    fn percent_used(&self, now: Timestamp) -> u32 {
        self.table.percent_used(now)
    }

    fn proxy_id(&self) -> u64 {
        self.table.proxy_id()
    }
}

fn contested<F: Fn(usize) -> bool>(
    shared: &Unshared,
    file: &str,
    is_lost: F,
) -> Proxy<Contested<F>> {
    Proxy::over(Contested { table: table(shared, file), swaps: Cell::new(0), is_lost }, file)
}

#[test]
fn a_request_that_loses_some_swaps_is_charged_once() {
    let mut proxy = contested(&Unshared::default(), TWO_A_MINUTE, |swap| swap % 4 != 3);
    assert_eq!([1, 2, 3].map(|id| proxy.request(id)), [Continue, Continue, Status(429)]);
}

#[test]
fn a_request_that_loses_every_swap_is_refused_and_neither_charged_nor_blocked() {
    let mut proxy = contested(&Unshared::default(), TWO_A_MINUTE, |swap| swap < SWAP_ATTEMPTS);
    assert_eq!([1, 2, 3].map(|id| proxy.request(id)), [Status(429), Continue, Continue]);
}

#[test]
fn a_permit_is_freed_once_when_its_swaps_are_lost() {
    let file = r#"{"policies": [{"algorithm": "concurrency", "limit": 2}]}"#;
    let mut proxy = contested(&Unshared::default(), file, |swap| swap % 2 == 0);
    assert_eq!([1, 2, 3].map(|id| proxy.request(id)), [Continue, Continue, Status(429)]);
    proxy.end(1);
    assert_eq!([4, 5].map(|id| proxy.request(id)), [Continue, Status(429)]);
}

#[test]
fn a_request_that_loses_its_second_counter_gives_back_its_first() {
    let file = r#"{"policies": [{"name": "each", "limit": 1, "window": "1m"},
        {"name": "all", "route": "/", "key": "global", "limit": 1, "window": "1m"}]}"#;
    let shared = Unshared::default();
    let rival = RefCell::new(Proxy::over(table(&shared, file), file));
    let mut proxy = contested(&shared, file, |swap| {
        if swap == 1 {
            let other_client = FakeStream::get("/").with_source("198.51.100.1:50000".into());
            assert_eq!(rival.borrow_mut().send(1, &other_client), Continue);
        }
        swap == 1
    });
    assert_eq!(proxy.request(1), Status(429));
    let other_path = FakeStream::get("/other");
    assert_eq!([2, 3].map(|id| proxy.send(id, &other_path)), [Continue, Status(429)]);
}
