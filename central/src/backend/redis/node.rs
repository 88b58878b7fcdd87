//! One Redis server, and this replica's one connection to it.

use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::Duration;

use levee::wire::Failure;
use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::io::AsyncDNSResolver;
use redis::{
    AsyncConnectionConfig, Client, Cmd, Pipeline, RedisError, RedisFuture, RedisResult, Value,
};

use super::address::Host;
use crate::locked;

/// A server that takes this long counts as down. No call waits for it past the call's own timeout.
const PATIENCE: Duration = Duration::from_secs(1);

pub struct Node {
    pub host: Host,
    /// The name that a cluster announces for it, beside its address.
    hostname: Option<String>,
    /// One for each name that its certificate may have, in the order in which they are tried.
    clients: Vec<Client>,
    /// `None` while it is down, so that calls fail at once until upkeep has connected again.
    connection: Mutex<Option<MultiplexedConnection>>,
}

impl Node {
    pub fn new(host: Host, hostname: Option<String>, clients: Vec<Client>) -> Node {
        Node { host, hostname, clients, connection: Mutex::new(None) }
    }

    pub fn hostname(&self) -> Option<&str> {
        self.hostname.as_deref()
    }

    pub fn is_connected(&self) -> bool {
        locked(&self.connection).is_some()
    }

    pub async fn connect(&self) -> RedisResult<()> {
        if !self.is_connected() {
            let connection = self.open_connection().await?;
            *locked(&self.connection) = Some(connection);
        }
        Ok(())
    }

    /// A new connection, which nothing else uses and which is not made again if it is lost.
    pub async fn open_connection(&self) -> RedisResult<MultiplexedConnection> {
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(PATIENCE))
            .set_response_timeout(Some(PATIENCE))
            .set_dns_resolver(Destination(self.host.0.clone()));
        let mut first_error = None;
        for client in &self.clients {
            match client.get_multiplexed_async_connection_with_config(&config).await {
                // The redis crate passes on only the text of a TLS error.
                Err(error) if error.to_string().contains("invalid peer certificate") => {
                    first_error.get_or_insert(error);
                }
                result => return result,
            }
        }
        Err(first_error.expect("a node has a client"))
    }

    /// A reply for each command, which may be the server's error. Nothing is ever sent twice.
    pub async fn send(&self, commands: &Pipeline) -> Result<Vec<Value>, (Failure, RedisError)> {
        let down = || (Failure::NotApplied, std::io::Error::other("the connection is lost").into());
        let mut connection = locked(&self.connection).clone().ok_or_else(down)?;
        let replies = connection.req_packed_commands(commands, 0, commands.len()).await;
        // After a failover behind one name, only a new connection leads to the new primary.
        if replies.as_ref().map_or(true, |replies| replies.iter().any(is_from_former_primary)) {
            *locked(&self.connection) = None;
        }
        replies.map_err(|error| (Failure::Unconfirmed, error))
    }

    /// Sends one command, and connects first if need be. Decisions do not use this, because they
    /// cannot wait for a connection.
    pub async fn query<T: redis::FromRedisValue>(&self, command: Cmd) -> RedisResult<T> {
        self.connect().await?;
        let replies =
            self.send(redis::pipe().add_command(command)).await.map_err(|(_, error)| error)?;
        Ok(T::from_redis_value(replies.into_iter().next().unwrap_or_default().extract_error()?)?)
    }
}

/// Whether the server says that it is a replica, or a primary that its replicas have left.
fn is_from_former_primary(reply: &Value) -> bool {
    let Value::ServerError(error) = reply else { return false };
    // Redis 6 reports an error inside a script as ERR, with the real code in its text.
    let text = error.details().unwrap_or_default();
    ["READONLY", "MASTERDOWN", "NOREPLICAS"]
        .iter()
        .any(|code| error.code() == *code || text.contains(code))
}

/// Leads a connection to this host, whichever name the client checks the certificate against.
struct Destination(String);

impl AsyncDNSResolver for Destination {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _certificate_name: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async move {
            let addresses = tokio::net::lookup_host((&*self.0, port)).await?;
            Ok(Box::new(addresses) as Box<dyn Iterator<Item = SocketAddr> + Send>)
        })
    }
}
