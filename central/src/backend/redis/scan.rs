//! Lists the keys of one kind on every primary, a page at a time and in fixed memory.

use std::sync::Arc;

use hashbrown::HashSet;
use redis::aio::MultiplexedConnection;
use redis::cmd;

use super::address::Host;
use super::node::Node;
use super::topology::Topology;
use crate::StoreError;
use crate::engine::store::Key;

/// How many keys the server looks at for one page. It serves no decision meanwhile.
const PAGE: usize = 500;
/// SCAN repeats keys when the server's table shrinks: it returns again those of the buckets that were
/// merged with the one at its cursor, and it has only just visited those. So it is enough to remember
/// the latest keys, unless the table shrinks to less than one part in this many at once.
const REMEMBERED: usize = 100_000;

pub struct KeyScan<'a> {
    topology: &'a Topology,
    /// Each name is this and the hex of a [`Key`].
    prefix: String,
    /// `None` before the first page.
    layout: Option<Vec<(u16, Host)>>,
    /// The primaries that are yet to be finished. The last is being scanned.
    nodes: Vec<Arc<Node>>,
    /// The cursor has a connection of its own. A server that has restarted orders its keys anew, so on
    /// another connection it could skip some keys and repeat others.
    position: Option<(MultiplexedConnection, u64)>,
    recent: RecentKeys,
}

#[derive(Default)]
struct RecentKeys {
    newer: HashSet<Key>,
    older: HashSet<Key>,
}

impl RecentKeys {
    /// Adds a key, and returns whether it is new.
    fn insert(&mut self, key: Key) -> bool {
        if self.newer.len() >= REMEMBERED {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
        }
        !self.older.contains(&key) && self.newer.insert(key)
    }
}

impl KeyScan<'_> {
    pub fn new(topology: &Topology, prefix: String) -> KeyScan<'_> {
        let (nodes, recent) = (Vec::new(), RecentKeys::default());
        KeyScan { topology, prefix, layout: None, nodes, position: None, recent }
    }

    /// The next keys, which may be none. `None` once each key has been returned exactly once.
    pub async fn next_page(&mut self) -> Result<Option<Vec<Key>>, StoreError> {
        if self.layout.is_none() {
            self.layout = Some(self.current_layout().await?);
            self.nodes = self.topology.primaries();
        }
        let Some(node) = self.nodes.last().cloned() else {
            // A key that moves between primaries during a scan can be found on both, or on neither.
            let is_unchanged = self.layout == Some(self.current_layout().await?);
            return if is_unchanged { Ok(None) } else { Err(moved()) };
        };
        let (mut connection, cursor) = match self.position.take() {
            Some(position) => position,
            None => (node.open_connection().await?, 0),
        };
        let mut scan = cmd("SCAN");
        scan.arg(cursor).arg("MATCH").arg(format!("{}*", self.prefix)).arg("COUNT").arg(PAGE);
        let (cursor, names): (u64, Vec<Vec<u8>>) =
            scan.query_async(&mut connection).await.map_err(explained)?;
        if cursor == 0 {
            self.nodes.pop();
        } else {
            self.position = Some((connection, cursor));
        }
        let mut keys = Vec::with_capacity(names.len());
        for name in names.iter().filter_map(|name| str::from_utf8(name).ok()) {
            let Some(key) = name.strip_prefix(&self.prefix).and_then(parse_key) else { continue };
            if self.topology.primary_of(name).is_none_or(|own| own.host != node.host) {
                return Err(moved());
            }
            if self.recent.insert(key) {
                keys.push(key);
            }
        }
        Ok(Some(keys))
    }

    async fn current_layout(&self) -> Result<Vec<(u16, Host)>, StoreError> {
        self.topology.refresh().await?;
        Ok(self.topology.layout())
    }
}

fn parse_key(digits: &str) -> Option<Key> {
    let bytes: [u8; 24] = hex::FromHex::from_hex(digits).ok()?;
    Some(Key { policy: u64::from_be_bytes(*bytes.first_chunk()?), subject: *bytes.last_chunk()? })
}

fn moved() -> StoreError {
    StoreError::Redis("keys moved between its servers while it was being read; try again".into())
}

fn explained(error: redis::RedisError) -> StoreError {
    if error.code() == Some("NOPERM") { StoreError::MayNotScan } else { error.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recent_key_is_known_again_in_fixed_memory() {
        let key = |number: usize| Key { policy: number as u64, subject: [0; 16] };
        let mut recent = RecentKeys::default();
        for number in 0..3 * REMEMBERED {
            assert!(recent.insert(key(number)));
            assert!(!recent.insert(key(number.saturating_sub(REMEMBERED - 1))));
        }
        assert!(recent.newer.len() + recent.older.len() <= 2 * REMEMBERED);
    }
}
