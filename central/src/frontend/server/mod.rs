//! Runs the limiter as a server: its threads, its ports and its background work.

mod connection;
mod lent_stream;
mod peer;
mod pool;
mod port;
mod threads;
mod tls;

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

pub use port::{Port, Protocol};
use threads::Threads;
pub use tls::Tls;
use tokio::sync::watch;
use tokio::task::JoinSet;

pub use super::admin::rules;
pub use super::admin::{CounterLine, Guard, Lookup, Operator, Reserved, Role, TokenFile};
pub use super::audit::{AuditEntry, AuditPage, Change};
pub use super::service::Service;
use super::webhook::Sender;
pub use super::webhook::{Webhook, WebhookSecret};
pub use crate::backend::place::{Copied, Place, copy};
use crate::backend::{Backend, system_time};
pub use crate::directory::Directory;
use crate::{Budget, Limiter, StoreError};

const UPKEEP_INTERVAL: Duration = Duration::from_millis(500);
const PUBLISH_INTERVAL: Duration = Duration::from_secs(1);

pub struct Server {
    service: Arc<Service>,
    threads: Arc<Threads>,
    stop_accepting: watch::Sender<()>,
    accepting: JoinSet<()>,
    stop_upkeep: mpsc::Sender<()>,
    upkeep: std::thread::JoinHandle<()>,
    event_sender: Option<Sender>,
}

impl Server {
    /// Opens the backend at `place`, has `limiter` build a limiter on it, and serves the ports.
    pub fn start(
        ports: Vec<Port>,
        place: Place,
        budget: Budget,
        limiter: impl FnOnce(Box<dyn Backend>) -> Limiter<dyn Backend>,
        directory: Directory,
        webhook: Option<Webhook>,
    ) -> Result<Server, Box<dyn std::error::Error + Send + Sync>> {
        let threads = Arc::new(Threads::start()?);
        let runtime = threads.pick();
        let is_shared = matches!(place, Place::Redis(_));
        let backend = runtime.block_on(place.open(budget))?;
        let service = Arc::new(Service::new(limiter(backend), directory));
        if is_shared {
            runtime.spawn(Arc::clone(&service).keep_taking_over());
        } else {
            runtime.block_on(service.take_over_usage())?;
        }
        // A store that is away now is read when a proxy next asks.
        let _ = runtime.block_on(service.read_rules());
        runtime.spawn(Arc::clone(&service).sync_rules());
        let event_sender =
            webhook.map(|webhook| Sender::start(webhook, Arc::clone(&service), runtime.clone()));
        let (stop_accepting, mut accepting) = (watch::Sender::new(()), JoinSet::new());
        let shared = port::Shared::new(Arc::clone(&service), Arc::clone(&threads))?;
        for port in ports {
            let _inside = runtime.enter();
            accepting.spawn(port.open(Arc::clone(&shared), stop_accepting.subscribe())?);
        }

        let sharing = Arc::clone(&service);
        runtime.spawn(async move {
            loop {
                sharing.publish_summary().await;
                tokio::time::sleep(PUBLISH_INTERVAL).await;
            }
        });
        let audited = Arc::clone(&service);
        runtime.spawn(
            async move { audited.audit_log().keep_saving(audited.limiter().backend()).await },
        );
        let (stop_upkeep, stopped) = mpsc::channel();
        let kept = Arc::clone(&service);
        let upkeep = std::thread::spawn(move || {
            while stopped.recv_timeout(UPKEEP_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                kept.limiter().backend().keep_up(system_time());
                kept.limiter().follow_rules(kept.now());
            }
        });
        Ok(Server {
            service,
            threads,
            stop_accepting,
            accepting,
            stop_upkeep,
            upkeep,
            event_sender,
        })
    }

    pub fn service(&self) -> &Service {
        &self.service
    }

    /// Finishes the calls that are open, and then saves every counter.
    pub fn stop(self) -> Result<(), StoreError> {
        drop((self.stop_accepting, self.stop_upkeep));
        self.threads.pick().block_on(self.accepting.join_all());
        self.threads.pick().block_on(self.service.save_audit_log());
        let backend = self.service.limiter().backend();
        if let Err(error) = self.threads.pick().block_on(backend.settle_ledgers()) {
            log::error!("{error}");
        }
        if let Some(sender) = self.event_sender {
            sender.stop();
        }
        drop(self.threads);
        let _ = self.upkeep.join();
        backend.close()
    }
}
