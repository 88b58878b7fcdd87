//! Which server holds which keys: the only one, the one that Sentinel names, or a cluster's primaries.
//!
//! The redis crate's cluster client would send a command again after a lost reply, which could charge
//! twice, and cannot pipeline across slots. So commands are routed here.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use hashbrown::HashMap;
use levee::wire::Failure;
use redis::{Cmd, ErrorKind, RedisError, RedisResult, Value, cmd};

use super::address::{Address, Host};
use super::node::Node;
use crate::locked;

const SLOTS: u16 = 16_384;
/// Enough for a slot that has moved, is moving on, and has reached a node without the script.
const WAVES: usize = 4;

/// A command's reply. The error says whether the command may have been carried out, and why it
/// failed.
pub type Reply = Result<Value, (Failure, RedisError)>;

pub struct Topology {
    pub address: Address,
    nodes: Mutex<HashMap<Host, Arc<Node>>>,
    /// The sentinels, or else the seeds. The last to respond comes first.
    guides: Mutex<Vec<Arc<Node>>>,
    /// The last slot of each range, in order, and its primary.
    ranges: Mutex<Vec<(u16, Arc<Node>)>>,
    is_single: AtomicBool,
}

/// One try at sending a command. It is tried again only after an error from the server, which
/// proves that it was not carried out.
struct Attempt {
    index: usize,
    node: Arc<Node>,
    is_asking: bool,
    lacks_script: bool,
}

impl Topology {
    pub fn new(address: Address) -> RedisResult<Topology> {
        let guide = |host| address.seed(host).map(Arc::new);
        let guides: Vec<Arc<Node>> = address.seeds.iter().map(guide).collect::<RedisResult<_>>()?;
        let nodes = guides
            .iter()
            .filter(|_| address.service.is_none())
            .map(|node| (node.host.clone(), Arc::clone(node)));
        Ok(Topology {
            nodes: Mutex::new(nodes.collect()),
            guides: Mutex::new(guides),
            ranges: Mutex::default(),
            is_single: AtomicBool::new(false),
            address,
        })
    }

    pub fn primary_of(&self, key: &str) -> Option<Arc<Node>> {
        let ranges = locked(&self.ranges);
        let slot = if ranges.len() > 1 {
            crc16::State::<crc16::XMODEM>::calculate(key.as_bytes()) % SLOTS
        } else {
            0
        };
        ranges
            .get(ranges.partition_point(|(last, _)| *last < slot))
            .map(|(_, node)| Arc::clone(node))
    }

    /// The last slot of each range, in order, and its primary.
    pub fn layout(&self) -> Vec<(u16, Host)> {
        locked(&self.ranges).iter().map(|(last, node)| (*last, node.host.clone())).collect()
    }

    pub fn primaries(&self) -> Vec<Arc<Node>> {
        let mut primaries: Vec<Arc<Node>> =
            locked(&self.ranges).iter().map(|(_, node)| Arc::clone(node)).collect();
        primaries.sort_by(|a, b| a.host.cmp(&b.host));
        primaries.dedup_by(|a, b| a.host == b.host);
        primaries
    }

    /// Asks who the primaries are now. If nobody responds, the last response stands.
    pub async fn refresh(&self) -> RedisResult<()> {
        let mut guides = locked(&self.guides).clone();
        if self.address.service.is_none() {
            guides.extend(self.primaries());
            guides.sort_by_key(|node| !node.is_connected());
        }
        let mut result = Ok(());
        for guide in guides.iter().take_while(|_| !self.is_single.load(Ordering::Relaxed)) {
            result = self.ask(guide).await.map(|ranges| *locked(&self.ranges) = ranges);
            if result.is_ok() {
                locked(&self.guides).sort_by_key(|other| other.host != guide.host);
                break;
            }
        }
        result
    }

    /// Makes the next refresh ask another server first, since the last one may be cut off from the
    /// rest and name a dead primary.
    pub fn doubt(&self) {
        locked(&self.guides).rotate_left(1);
    }

    /// Sends each command to its key's primary, in one round trip unless the key has moved.
    pub async fn run(&self, commands: &[(&str, Cmd)], script: &str) -> Vec<Reply> {
        let unknown =
            || Err((Failure::NotApplied, std::io::Error::other("no primary is known").into()));
        let mut replies: Vec<Option<Reply>> = commands.iter().map(|_| None).collect();
        let first = |(index, (key, _)): (usize, &(&str, Cmd))| {
            Some(Attempt {
                index,
                node: self.primary_of(key)?,
                is_asking: false,
                lacks_script: false,
            })
        };
        let mut attempts: Vec<Attempt> = commands.iter().enumerate().filter_map(first).collect();
        for _ in 0..WAVES {
            attempts.sort_by_key(|attempt| Arc::as_ptr(&attempt.node));
            let groups = attempts.chunk_by(|a, b| Arc::ptr_eq(&a.node, &b.node));
            let responses = join_all(groups.map(|group| send(group, commands, script))).await;
            for (attempt, reply) in
                std::mem::take(&mut attempts).into_iter().zip(responses.into_iter().flatten())
            {
                let index = attempt.index;
                if let Err((Failure::NotApplied, error)) = &reply {
                    attempts.extend(self.follow(attempt, error).await);
                }
                replies[index] = Some(reply);
            }
        }
        replies.into_iter().map(|reply| reply.unwrap_or_else(unknown)).collect()
    }

    /// The next attempt, if the error says how to succeed.
    async fn follow(&self, attempt: Attempt, error: &RedisError) -> Option<Attempt> {
        if error.code() == Some("NOSCRIPT") {
            return Some(Attempt { lacks_script: true, ..attempt });
        }
        let (name, port) = error.redirect_node()?.0.rsplit_once(':')?;
        let node = self.node(name, port.parse().ok()?, None, &attempt.node).ok()?;
        node.connect().await.ok()?;
        Some(Attempt { node, is_asking: error.code() == Some("ASK"), ..attempt })
    }

    async fn ask(&self, guide: &Arc<Node>) -> RedisResult<Vec<(u16, Arc<Node>)>> {
        if let Some(service) = &self.address.service {
            let primary: Option<Host> = guide
                .query(cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(service).take())
                .await?;
            let (name, port) =
                primary.ok_or(std::io::Error::other("Sentinel knows no primary of that name"))?;
            return Ok(vec![(SLOTS, self.node(&name, port, None, guide)?)]);
        }
        let slots: Vec<Vec<Value>> = match guide.query(cmd("CLUSTER").arg("SLOTS").take()).await {
            Err(error) if matches!(error.code(), Some("ERR" | "NOPERM")) => {
                let info: String =
                    guide.query(cmd("INFO").arg("cluster").take()).await.unwrap_or_default();
                if info.contains("cluster_enabled:1") {
                    return Err(error);
                }
                // Limiters would each take the first to respond, and split their usage between them.
                if self.address.seeds.len() > 1 {
                    return Err((
                        ErrorKind::InvalidClientConfig,
                        "the URL names several hosts, and they are not a cluster",
                    )
                        .into());
                }
                self.is_single.store(true, Ordering::Relaxed);
                return Ok(vec![(SLOTS, Arc::clone(guide))]);
            }
            slots => slots?,
        };
        let mut ranges = Vec::new();
        for range in &slots {
            if let [_, Value::Int(last), Value::Array(primary), ..] = &range[..]
                && let [name, Value::Int(port), rest @ ..] = &primary[..]
            {
                let name: Option<String> = redis::from_redis_value_ref(name)?;
                // Since Redis 7, the node's id is followed by a map that may have its host name.
                let metadata: BTreeMap<String, String> =
                    rest.get(1).map(redis::from_redis_value_ref).transpose()?.unwrap_or_default();
                let hostname = metadata.get("hostname").map(String::as_str);
                let node = self.node(&name.unwrap_or_default(), *port as u16, hostname, guide)?;
                ranges.push((*last as u16, node));
            }
        }
        ranges.sort_by_key(|(last, _)| *last);
        // A node that was taken out of the cluster goes on responding, with no slots.
        if ranges.is_empty() {
            Err(std::io::Error::other("the cluster has no slots").into())
        } else {
            Ok(ranges)
        }
    }

    /// A server that gives no name for a node means its own.
    fn node(
        &self,
        name: &str,
        port: u16,
        hostname: Option<&str>,
        told_by: &Node,
    ) -> RedisResult<Arc<Node>> {
        let host = (if name.is_empty() { &told_by.host.0 } else { name }.to_owned(), port);
        let mut nodes = locked(&self.nodes);
        // A redirection gives only an address, so the host name may be learnt later.
        let is_current = |node: &Arc<Node>| hostname.is_none() || node.hostname() == hostname;
        if !nodes.get(&host).is_some_and(is_current) {
            // Servers come and go under new addresses, as in Kubernetes.
            nodes.retain(|_, node| Arc::strong_count(node) > 1);
            nodes.insert(host.clone(), Arc::new(self.address.discovered(&host, hostname)?));
        }
        Ok(Arc::clone(&nodes[&host]))
    }
}

/// `group` is all for one node.
async fn send(group: &[Attempt], commands: &[(&str, Cmd)], script: &str) -> Vec<Reply> {
    let (mut pipeline, mut places) =
        (redis::Pipeline::with_capacity(group.len()), Vec::with_capacity(group.len()));
    if group.iter().any(|attempt| attempt.lacks_script) {
        pipeline.cmd("SCRIPT").arg("LOAD").arg(script);
    }
    for attempt in group {
        if attempt.is_asking {
            pipeline.cmd("ASKING");
        }
        places.push(pipeline.len());
        pipeline.add_command(commands[attempt.index].1.clone());
    }
    let mut values = group[0].node.send(&pipeline).await;
    let reply = |place: usize| match &mut values {
        Ok(values) => std::mem::take(&mut values[place])
            .extract_error()
            .map_err(|error| (Failure::NotApplied, error)),
        Err(failure) => Err(failure.clone()),
    };
    places.into_iter().map(reply).collect()
}
