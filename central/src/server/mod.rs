//! The limiter behind HTTP.

mod routes;
mod tls;

use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, SystemTime};

use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use levee::Time;
pub use tls::Tls;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio::sync::oneshot;

use crate::directory::{Endpoint, KeyFile};
use crate::{Limiter, StoreError};

const UPKEEP_INTERVAL: Duration = Duration::from_millis(500);
/// For a TLS handshake or a call's body, and for the calls that are open at a stop.
const PATIENCE: Duration = Duration::from_secs(10);
/// Longer than the hour after which Envoy closes an idle connection by default, so that
/// no call meets a connection that is just being closed from here.
const IDLE: Duration = Duration::from_secs(3_700);

#[derive(Clone)]
pub enum Directory {
    File(Arc<KeyFile>),
    Endpoint(Arc<Endpoint>),
}

pub struct Service {
    pub limiter: Limiter,
    directory: RwLock<Directory>,
}

impl Service {
    pub fn set_directory(&self, directory: Directory) {
        // The old one is dropped after the lock, since freeing a large file takes a while.
        let _old = std::mem::replace(
            &mut *self.directory.write().unwrap_or_else(PoisonError::into_inner),
            directory,
        );
    }

    fn directory(&self) -> Directory {
        self.directory.read().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

/// A running limiter.
pub struct Server {
    pub service: Arc<Service>,
    runtime: Runtime,
    stop_accepting: oneshot::Sender<()>,
    accepting: tokio::task::JoinHandle<()>,
    stop_upkeep: std::sync::mpsc::Sender<()>,
    upkeep: std::thread::JoinHandle<()>,
}

impl Server {
    pub fn start(
        listener: std::net::TcpListener,
        limiter: Limiter,
        directory: Directory,
        tls: Option<Tls>,
    ) -> std::io::Result<Server> {
        let service = Arc::new(Service { limiter, directory: RwLock::new(directory) });
        let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
        listener.set_nonblocking(true)?;
        let listener = runtime.block_on(async { TcpListener::from_std(listener) })?;
        let (stop_accepting, stopped) = oneshot::channel();
        let accepting = runtime.spawn(accept(listener, tls, Arc::clone(&service), stopped));

        let (stop_upkeep, stopped) = std::sync::mpsc::channel();
        let kept = Arc::clone(&service);
        let upkeep = std::thread::spawn(move || {
            while stopped.recv_timeout(UPKEEP_INTERVAL)
                == Err(std::sync::mpsc::RecvTimeoutError::Timeout)
            {
                kept.limiter.keep_up(now());
            }
        });
        Ok(Server { service, runtime, stop_accepting, accepting, stop_upkeep, upkeep })
    }

    /// Answers the calls that are open, and then saves every counter.
    pub fn stop(self) -> Result<(), StoreError> {
        drop((self.stop_accepting, self.stop_upkeep));
        let _ = self.runtime.block_on(self.accepting);
        self.runtime.shutdown_background();
        let _ = self.upkeep.join();
        self.service.limiter.close()
    }
}

fn now() -> Time {
    Time(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64)
}

async fn accept(
    listener: TcpListener,
    tls: Option<Tls>,
    service: Arc<Service>,
    mut stopped: oneshot::Receiver<()>,
) {
    let connections = GracefulShutdown::new();
    loop {
        tokio::select! {
            _ = &mut stopped => break,
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => drop(tokio::spawn(greet(stream, tls.clone(), Arc::clone(&service), connections.watcher()))),
                Err(error) => {
                    // Most likely the process is out of files, which only time can mend.
                    log::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            },
        }
    }
    drop(listener);
    let _ = tokio::time::timeout(PATIENCE, connections.shutdown()).await;
}

async fn greet(stream: TcpStream, tls: Option<Tls>, service: Arc<Service>, watcher: Watcher) {
    let _ = stream.set_nodelay(true);
    match tls {
        None => serve(stream, service, watcher).await,
        Some(tls) => {
            if let Ok(Ok(stream)) =
                tokio::time::timeout(PATIENCE, tls.acceptor.accept(stream)).await
            {
                serve(stream, service, watcher).await;
            }
        }
    }
}

async fn serve(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    service: Arc<Service>,
    watcher: Watcher,
) {
    let mut http = Builder::new(TokioExecutor::new());
    http.http1().timer(TokioTimer::new()).header_read_timeout(IDLE);
    let answer = service_fn(move |request| routes::answer(Arc::clone(&service), request));
    // A connection that breaks is the proxy's to notice.
    let _ = watcher.watch(http.serve_connection(TokioIo::new(stream), answer).into_owned()).await;
}
