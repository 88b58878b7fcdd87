//! Accepts connections on one port.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};

use super::connection::Connection;
use super::peer::Peer;
use super::pool::{Pool, PoolSizes};
use super::threads::Threads;
use super::tls::Tls;
use crate::frontend::admin::Guard;
use crate::frontend::http::IO_TIMEOUT;
use crate::frontend::service::Service;

/// A connection that has lost its place keeps its file until its thread has closed it. Accepting
/// pauses while this many are in that state, so that a flood cannot outrun the closing.
const MAX_CLOSING: usize = 8;

#[derive(Clone)]
pub enum Protocol {
    Levee,
    /// Unless it is open, a caller needs the token or a client certificate.
    Rls {
        is_open: bool,
    },
    Admin(Arc<Guard>),
}

pub struct Port {
    pub listener: std::net::TcpListener,
    pub tls: Option<Tls>,
    pub protocol: Protocol,
}

/// What all ports of one server have in common.
pub(super) struct Shared {
    service: Arc<Service>,
    threads: Arc<Threads>,
    sizes: PoolSizes,
    authenticated: Arc<Pool>,
}

impl Shared {
    pub fn new(service: Arc<Service>, threads: Arc<Threads>) -> std::io::Result<Arc<Shared>> {
        let sizes = PoolSizes::raise_file_limit()?;
        let warning = format!(
            "{} connections with the token are open, so those idle longest are closed; \
             raise the hard limit of open files, or add replicas",
            sizes.authenticated
        );
        let authenticated = Pool::new(sizes.authenticated, warning);
        Ok(Arc::new(Shared { service, threads, sizes, authenticated }))
    }
}

impl Port {
    /// Serves until the sender of `stop` is dropped, and then finishes the calls that are open.
    pub(super) fn open(
        self,
        shared: Arc<Shared>,
        mut stop: watch::Receiver<()>,
    ) -> std::io::Result<impl Future<Output = ()>> {
        let Port { listener, tls, protocol } = self;
        listener.set_nonblocking(true)?;
        let listener = TcpListener::from_std(listener)?;
        let size = match protocol {
            Protocol::Admin(_) => shared.sizes.unauthenticated_admin,
            Protocol::Levee | Protocol::Rls { .. } => shared.sizes.unauthenticated,
        };
        let warning = format!(
            "{size} connections without the token are open on {}, so those idle longest are closed",
            listener.local_addr()?
        );
        let unauthenticated = Pool::new(size, warning);
        let files = Arc::new(Semaphore::new(size + MAX_CLOSING));
        Ok(async move {
            let connections = watch::Sender::new(());
            loop {
                let next =
                    async { (Arc::clone(&files).acquire_owned().await, accept(&listener).await) };
                let (file, (stream, address)) = tokio::select! {
                    _ = stop.changed() => break,
                    next = next => next,
                };
                let file = file.expect("the semaphore is never closed");
                let connection = Connection {
                    peer: Arc::new(Peer::new(&unauthenticated, &shared.authenticated, file)),
                    address: address.ip(),
                    protocol: protocol.clone(),
                    service: Arc::clone(&shared.service),
                    stop: connections.subscribe(),
                };
                shared.threads.pick().spawn(connection.run(stream, tls.clone()));
            }
            drop(listener);
            connections.send_replace(());
            let _ = tokio::time::timeout(IO_TIMEOUT, connections.closed()).await;
        })
    }
}

/// The stream belongs to no runtime yet, so that any thread can take it.
async fn accept(listener: &TcpListener) -> (std::net::TcpStream, SocketAddr) {
    loop {
        match listener.accept().await.and_then(|(stream, peer)| Ok((stream.into_std()?, peer))) {
            Ok(accepted) => return accepted,
            // A client that has left already must not hold up the next one.
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
            Err(error) => {
                // Most likely the machine is out of files or memory, which only time can mend.
                log::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}
