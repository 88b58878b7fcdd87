//! One server, and the one connection to it.

use std::sync::Mutex;
use std::time::Duration;

use levee::wire::Failure;
use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::{AsyncConnectionConfig, Client, Cmd, Pipeline, RedisError, RedisResult, Value};

use super::address::Host;
use crate::locked;

/// A server that takes this long counts as down. No call waits for it past the call's own timeout.
const PATIENCE: Duration = Duration::from_secs(1);

pub struct Node {
    pub host: Host,
    client: Client,
    /// `None` while it is down, so that calls fail at once until upkeep has connected again.
    connection: Mutex<Option<MultiplexedConnection>>,
}

impl Node {
    pub fn new(host: Host, client: Client) -> Node {
        Node { host, client, connection: Mutex::new(None) }
    }

    pub fn is_connected(&self) -> bool {
        locked(&self.connection).is_some()
    }

    pub async fn connect(&self) -> RedisResult<()> {
        if !self.is_connected() {
            let config = AsyncConnectionConfig::new()
                .set_connection_timeout(Some(PATIENCE))
                .set_response_timeout(Some(PATIENCE));
            let connection =
                self.client.get_multiplexed_async_connection_with_config(&config).await?;
            *locked(&self.connection) = Some(connection);
        }
        Ok(())
    }

    /// A reply for each command, which may be the server's error. Nothing is ever sent twice.
    pub async fn send(&self, commands: &Pipeline) -> Result<Vec<Value>, (Failure, RedisError)> {
        let down = || (Failure::NotApplied, std::io::Error::other("the connection is lost").into());
        let mut connection = locked(&self.connection).clone().ok_or_else(down)?;
        connection.req_packed_commands(commands, 0, commands.len()).await.map_err(|error| {
            *locked(&self.connection) = None;
            (Failure::Unconfirmed, error)
        })
    }

    /// For upkeep, which can wait for a connection.
    pub async fn query<T: redis::FromRedisValue>(&self, command: Cmd) -> RedisResult<T> {
        self.connect().await?;
        let replies =
            self.send(redis::pipe().add_command(command)).await.map_err(|(_, error)| error)?;
        Ok(T::from_redis_value(replies.into_iter().next().unwrap_or_default().extract_error()?)?)
    }
}
