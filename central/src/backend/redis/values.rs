//! Counters as Redis keeps them: bytes that are read, and swapped only if they have not changed.
//!
//! This is a stored format. A key is `PREFIX:1:` and the hex of the policy's identity and the subject.
//! A value is the byte 1, a stamp of eight bytes that is new for each write, and a [`StoredCounter`] in postcard's encoding.
//! A counter that has senders, which only `sync_every` gives it, has the byte 2 and that list at its end.
//!
//! The stamp of a counter that may be evicted starts with its [`Ranking`]: two bytes for the pool and two
//! for the rank. The rest is random. Releases that know no rankings take it for any other stamp, so they
//! can share a store with this one. The stamp of any other counter starts with [`POSTED`]. A counter
//! that has neither was last written by 0.1.0, so its ledger has yet to hear of some of its usage.

use std::sync::LazyLock;

use levee::wire::Failure;
use levee::{Millis, Timestamp};
use redis::{RedisError, Script, cmd};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::topology::{Reply, Topology};
use crate::engine::budget::{Pool, Rank, Ranking};
use crate::engine::leases::LeaseHolder;
use crate::engine::store::{Key, Record, Sender};

const FORMAT: u8 = 1;
const FORMAT_WITH_SENDERS: u8 = 2;
const HEAD_BYTES: usize = 9;
/// No pool's tag starts with a zero, so this cannot pass for a ranking.
const POSTED: [u8; 4] = *b"\0led";
const SWAP: &str = include_str!("swap.lua");
static SWAP_HASH: LazyLock<String> = LazyLock::new(|| Script::new(SWAP).get_hash().into());
/// A counter that has just emptied keeps its epoch this much longer, for refunds on their way.
const LINGER: Millis = Millis::SECOND;
/// A huge charge can leave a bucket in debt for longer than Redis can count, and it would refuse the write.
const LONGEST_LIFETIME: Millis = Millis::DAY.times(100 * 365);

#[derive(Serialize, Deserialize)]
pub struct StoredCounter {
    /// A random number from when the key was made. A refund must name it, so that none goes to a
    /// counter that has lost the charge.
    pub epoch: u64,
    pub record: Option<Record>,
    /// Kept beside the counter, so that all replicas together lease no more than one limiter would.
    pub leases: Vec<LeaseHolder>,
    /// Stored in the value's stamp, and not in its payload.
    #[serde(skip)]
    pub ranking: Option<Ranking>,
    /// Stored after the other fields, if there are any.
    #[serde(skip)]
    pub senders: Vec<Sender>,
}

/// A key's value. It is empty if there is none.
#[derive(Clone, Default)]
pub struct Bytes(Vec<u8>);

pub enum Swapped {
    Yes(Timestamp),
    Conflict,
    Failed(Failure, RedisError),
}

impl StoredCounter {
    pub fn expiry(&self) -> Timestamp {
        self.leases
            .iter()
            .map(LeaseHolder::expiry)
            .chain(self.senders.iter().map(Sender::expiry))
            .chain(self.record.as_ref().map(Record::expiry))
            .max()
            .unwrap_or_default()
    }

    pub fn encode(&self) -> Bytes {
        let mut bytes = self.stamped();
        match self.ranking {
            Some(Ranking { pool, rank }) => {
                bytes.0[1..5].copy_from_slice([tag_of(pool), rank.0.to_le_bytes()].as_flattened());
            }
            None => bytes.0[1..5].copy_from_slice(&POSTED),
        }
        bytes
    }

    /// For a counter from another store, which may have had no ledger for it.
    pub fn encode_unposted(&self) -> Bytes {
        let mut bytes = self.stamped();
        bytes.0[1..3].fill(0);
        bytes
    }

    fn stamped(&self) -> Bytes {
        if self.senders.is_empty() {
            return Bytes::stamped(self);
        }
        let mut bytes = Bytes::stamped(&(self, &self.senders));
        bytes.0[0] = FORMAT_WITH_SENDERS;
        bytes
    }
}

impl Bytes {
    /// A value with a new stamp.
    pub fn new(payload: &[u8]) -> Bytes {
        Bytes([&[FORMAT], &rand::random::<u64>().to_le_bytes()[..], payload].concat())
    }

    /// A value with a new stamp, whose payload is `content` in postcard's encoding.
    pub fn stamped(content: &impl Serialize) -> Bytes {
        Bytes::with_stamp(rand::random_range(1..=u64::MAX), content)
    }

    /// `stamp` must not be 0, which stands for no value.
    pub fn with_stamp(stamp: u64, content: &impl Serialize) -> Bytes {
        let head = Bytes::head(stamp).0;
        Bytes(postcard::to_extend(content, head).expect("a stored type can always be encoded"))
    }

    /// The start of a value with this stamp, which is all that a swap compares.
    pub fn head(stamp: u64) -> Bytes {
        if stamp == 0 {
            return Bytes::default();
        }
        Bytes([&[FORMAT], &stamp.to_le_bytes()[..]].concat())
    }

    /// It is 0 if there is no value.
    pub fn stamp(&self) -> u64 {
        let stamp = self.0.get(1..).and_then(<[u8]>::first_chunk);
        stamp.map_or(0, |stamp| u64::from_le_bytes(*stamp))
    }

    /// What follows the stamp. `None` if there is no value, or it has another format.
    pub fn payload(&self) -> Option<&[u8]> {
        self.0.get(HEAD_BYTES..).filter(|_| self.0[0] == FORMAT)
    }

    pub fn content<T: DeserializeOwned>(&self) -> Option<T> {
        levee::wire::decode(self.payload()?)
    }

    /// `None` for a value that Levee did not write, which is then left as it is.
    pub fn decode(&self) -> Option<StoredCounter> {
        if self.is_empty() {
            return Some(StoredCounter {
                epoch: rand::random(),
                record: None,
                leases: Vec::new(),
                ranking: None,
                senders: Vec::new(),
            });
        }
        let (counter, senders) = match self.0[0] {
            FORMAT_WITH_SENDERS => levee::wire::decode(self.0.get(HEAD_BYTES..)?)?,
            _ => (self.content()?, Vec::new()),
        };
        Some(StoredCounter { ranking: self.ranking(), senders, ..counter })
    }

    pub fn ranking(&self) -> Option<Ranking> {
        let &[_, first, second, low, high] = self.0.first_chunk()?;
        let pool = Pool::ALL.into_iter().find(|pool| tag_of(*pool) == [first, second])?;
        Some(Ranking { pool, rank: Rank(u16::from_le_bytes([low, high])) })
    }

    pub fn is_marked_as_posted(&self) -> bool {
        self.0.get(1..5) == Some(&POSTED)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn says_the_same(&self, other: &Bytes) -> bool {
        self.0.get(HEAD_BYTES..) == other.0.get(HEAD_BYTES..)
    }
}

/// A key's name, what was read from it, what to store, and for how long.
pub struct Swap<'a> {
    pub name: &'a str,
    pub old: &'a Bytes,
    pub new: &'a Bytes,
    pub lifetime: Millis,
}

impl Topology {
    /// Starts the name of every key.
    pub fn namespace(&self) -> String {
        format!("{}:{FORMAT}:", self.address.prefix)
    }

    /// A counter's name in Redis. It is made of hashes, so no client's text can choose its hash
    /// slot.
    pub fn name_of(&self, key: Key) -> String {
        format!(
            "{}:{FORMAT}:{:016x}{:032x}",
            self.address.prefix,
            key.policy,
            u128::from_be_bytes(key.subject)
        )
    }

    /// Each key's value, and the time at the first one's server. There must be a key.
    pub async fn read(&self, names: &[&str]) -> Result<(Vec<Bytes>, Timestamp), RedisError> {
        let gets = names.iter().map(|name| (*name, cmd("GET").arg(name).take()));
        let commands: Vec<_> = gets.chain([(names[0], cmd("TIME"))]).collect();
        let mut replies = self.run(&commands, SWAP).await;
        let time = time(parsed(replies.pop().expect("the time was asked for"))?);
        let value = |reply| Ok(Bytes(parsed::<Option<Vec<u8>>>(reply)?.unwrap_or_default()));
        Ok((replies.into_iter().map(value).collect::<Result<_, RedisError>>()?, time))
    }

    /// The stamp of a key's value, without reading the rest of it.
    pub async fn read_stamp(&self, name: &str) -> Result<u64, RedisError> {
        let command = cmd("GETRANGE").arg(name).arg(0).arg(HEAD_BYTES - 1).take();
        Ok(Bytes(parsed(self.run(&[(name, command)], SWAP).await.remove(0))?).stamp())
    }

    pub async fn swap(&self, swaps: &[Swap<'_>]) -> Vec<Swapped> {
        let commands = swaps.iter().map(|Swap { name, old, new, lifetime }| {
            let mut command = redis::Cmd::with_capacity(7, 160 + name.len() + new.0.len());
            command.arg("EVALSHA").arg(&*SWAP_HASH).arg(1).arg(name);
            command
                .arg(old.0.get(..HEAD_BYTES).unwrap_or_default())
                .arg(&new.0)
                .arg((*lifetime + LINGER).min(LONGEST_LIFETIME).0);
            (*name, command)
        });
        let swapped = |reply: Reply| match reply.map(redis::from_redis_value) {
            Ok(Ok(Some(now))) => Swapped::Yes(time(now)),
            Ok(Ok(None)) => Swapped::Conflict,
            Ok(Err(error)) => Swapped::Failed(Failure::Unconfirmed, error.into()),
            Err((failure, error)) => Swapped::Failed(failure, error),
        };
        self.run(&commands.collect::<Vec<_>>(), SWAP).await.into_iter().map(swapped).collect()
    }
}

fn tag_of(pool: Pool) -> [u8; 2] {
    match pool {
        Pool::Anonymous => *b"An",
        Pool::Accounts => *b"Ac",
        Pool::Histories => *b"Hi",
    }
}

fn parsed<T: redis::FromRedisValue>(reply: Reply) -> Result<T, RedisError> {
    Ok(redis::from_redis_value(reply.map_err(|(_, error)| error)?)?)
}

fn time((seconds, microseconds): (u64, u64)) -> Timestamp {
    Timestamp(seconds * 1_000 + microseconds / 1_000)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::redis::{Address, Passwords};

    #[test]
    fn keys_and_values_of_format_1_are_found_and_read_whole() {
        let topology =
            Topology::new(Address::parse("redis://localhost", Passwords::default()).unwrap())
                .unwrap();
        let read = |line: &str| {
            let (name, digits) = line.split_once(' ').unwrap();
            let stored = Bytes(hex::decode(digits).unwrap()).decode().unwrap();
            let record = stored.record.unwrap();
            assert_eq!(
                (&*topology.name_of(record.key()), stored.epoch, record.expiry()),
                (name, 77, Timestamp(1_798_761_660_000))
            );
            match record {
                Record::Meter { amount, .. } => (amount, stored.leases.len()),
                Record::Log { entries, .. } => {
                    (entries.iter().map(|(_, units)| u64::from(*units)).sum(), 0)
                }
                Record::Holders { entries, .. } => (entries[0].0, 0),
                Record::LogChange { .. }
                | Record::Ranking { .. }
                | Record::Evicted { .. }
                | Record::Sender { .. }
                | Record::Ledger { .. }
                | Record::LedgerFigures { .. }
                | Record::Set { .. } => {
                    panic!("only the journal has these")
                }
            }
        };
        assert!(include_str!("../../../tests/fixtures/redis-v1.txt").lines().map(read).eq([
            (42, 1),
            (3, 0),
            (9, 0)
        ]));
    }
}
