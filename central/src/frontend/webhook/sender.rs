//! Claims the events that are due, posts them, and stores what became of each.
//!
//! It has a thread of its own, so neither the receiver nor a large outbox holds up a decision.

use std::pin::pin;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use futures_util::future::{Either, join_all, select};
use levee::{Millis, Timestamp};
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::{AT_ONCE, TIMEOUT, Undelivered, Webhook, WebhookMetrics, payload};
use crate::StoreError;
use crate::backend::outbox::{self, Claim, Event, Listener, NextStep};
use crate::backend::{RecordSet, SetEdit, change_set};
use crate::frontend::service::Service;
use crate::throttle::Throttle;

/// Long enough for a post, and for storing its result.
const CLAIM_LASTS: Millis = Millis(TIMEOUT.as_millis() as u64 + 5_000);
const STORE_TIMEOUT: Duration = Duration::from_secs(3);
const FIRST_RETRY: Millis = Millis::SECOND.times(5);
const LONGEST_RETRY: Millis = Millis::HOUR;
const RETRIED_FOR: Millis = Millis::DAY.times(3);
/// How often an idle replica looks for events that another replica has left behind.
const IDLE_PAUSE: Duration = Duration::from_secs(30);
/// Redis writes the whole outbox twice for each pass, so passes keep this far apart.
const PAUSE: Duration = Duration::from_millis(100);
/// After a pass in which the store or every post failed.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);
/// How long a limiter that is stopping waits for its open posts.
const GRACE: Duration = Duration::from_secs(2);

pub struct Sender {
    stop: watch::Sender<()>,
    thread: JoinHandle<()>,
}

/// What the backend tells the sender.
struct Arrivals {
    added: Notify,
    metrics: WebhookMetrics,
    overflow_log: Throttle,
}

struct Delivery {
    webhook: Arc<Webhook>,
    service: Arc<Service>,
    arrivals: Arc<Arrivals>,
    metrics: WebhookMetrics,
    stop: watch::Receiver<()>,
    post_log: Throttle,
    store_log: Throttle,
}

/// How one pass over the outbox ended.
enum Pass {
    /// Nothing is due for this long.
    Idle(Duration),
    Delivered,
    Failed,
}

impl Listener for Arrivals {
    fn note_added(&self) {
        self.added.notify_one();
    }

    fn note_overflow(&self, events: usize) {
        let total = self.metrics.dropped.inc_by(events as u64) + events as u64;
        if events > 0 && self.overflow_log.is_due() {
            log::error!(
                "{} events wait for the webhook, so new ones are dropped ({total} so far)",
                outbox::MAX_WAITING
            );
        }
    }
}

impl Sender {
    /// Has the backend keep events from now on, and starts to post them.
    pub fn start(webhook: Webhook, service: Arc<Service>, runtime: Handle) -> Sender {
        log::info!("quota events are posted to {}", webhook.host());
        let metrics = service.webhook_metrics();
        let arrivals = Arc::new(Arrivals {
            added: Notify::new(),
            metrics: metrics.clone(),
            overflow_log: Throttle::default(),
        });
        service.limiter().backend().keep_events(Arc::<Arrivals>::clone(&arrivals));
        let stop = watch::Sender::new(());
        let delivery = Delivery {
            webhook: Arc::new(webhook),
            service,
            arrivals,
            metrics,
            stop: stop.subscribe(),
            post_log: Throttle::default(),
            store_log: Throttle::default(),
        };
        Sender { stop, thread: std::thread::spawn(move || runtime.block_on(delivery.run())) }
    }

    /// Call this while the runtime still runs. The events that are left stay in the store.
    pub fn stop(self) {
        drop(self.stop);
        let _ = self.thread.join();
    }
}

impl Delivery {
    async fn run(&self) {
        loop {
            let pass = self.pass().await.unwrap_or_else(|problem| {
                if self.store_log.is_due() {
                    log::warn!("cannot use the webhook's events in the store: {problem}");
                }
                Pass::Failed
            });
            let pause = async {
                sleep(PAUSE).await;
                match pass {
                    Pass::Idle(wait) => drop(timeout(wait, self.arrivals.added.notified()).await),
                    Pass::Delivered => {}
                    Pass::Failed => sleep(PAUSE_AFTER_FAILURE).await,
                }
            };
            if let Either::Left(_) = select(pin!(self.stopping()), pin!(pause)).await {
                return;
            }
        }
    }

    /// Returns once the limiter is stopping.
    async fn stopping(&self) {
        let _ = self.stop.clone().changed().await;
    }

    async fn pass(&self) -> Result<Pass, String> {
        let (claims, next_due) =
            self.change(|set, now| outbox::claim(set, AT_ONCE, CLAIM_LASTS, now)).await?;
        if claims.is_empty() {
            let wait = next_due.map(|due| Duration::from_millis((due - self.service.now()).0));
            return Ok(Pass::Idle(wait.map_or(IDLE_PAUSE, |wait| wait.min(IDLE_PAUSE))));
        }
        let results = join_all(claims.iter().map(|claim| self.post(claim.event.clone()))).await;
        let pass = if results.iter().any(Result::is_ok) { Pass::Delivered } else { Pass::Failed };
        let steps: Vec<(Claim, NextStep)> = (claims.into_iter().zip(results))
            .map(|(claim, result)| {
                let step = self.next_step(&claim, result);
                (claim, step)
            })
            .collect();
        self.change(|set, now| (outbox::settle(set, &steps, now), ())).await?;
        Ok(pass)
    }

    /// Changes the outbox. Returns what else `plan` returned, and when the next event is due.
    async fn change<T>(
        &self,
        plan: impl Fn(&RecordSet, Timestamp) -> (SetEdit, T),
    ) -> Result<(T, Option<Timestamp>), String> {
        let (backend, now) = (self.service.limiter().backend(), self.service.now());
        let planned = |set: &RecordSet| Ok::<_, StoreError>(plan(set, now));
        let changed = timeout(STORE_TIMEOUT, change_set(backend, outbox::SET_NAME, now, planned));
        let (set, outcome) = (changed.await)
            .or(Err("the store did not answer"))?
            .map_err(|error| error.to_string())?;
        let due: Vec<Timestamp> = outbox::due_times(&set, now).map(|(due, _)| due).collect();
        self.metrics.waiting.set(due.len() as i64);
        Ok((outcome, due.into_iter().min()))
    }

    async fn post(&self, event: Event) -> Result<(), Undelivered> {
        let webhook = Arc::clone(&self.webhook);
        let posting = tokio::task::spawn_blocking(move || webhook.post(&event));
        let out_of_time = async {
            self.stopping().await;
            sleep(GRACE).await;
        };
        match select(posting, pin!(out_of_time)).await {
            Either::Left((result, _)) => result.map_err(Undelivered::because)?,
            Either::Right(_) => Err(Undelivered::because("the limiter is stopping")),
        }
    }

    /// Also counts and logs the result.
    fn next_step(&self, claim: &Claim, result: Result<(), Undelivered>) -> NextStep {
        let Err(Undelivered { cause, retry_after }) = result else {
            self.metrics.delivered.inc();
            return NextStep::Finished;
        };
        self.metrics.failed_posts.inc();
        let (event, host, now) = (&claim.event, self.webhook.host(), self.service.now());
        let Some(delay) = retry_delay(claim.attempt, now - event.at, retry_after) else {
            self.metrics.dropped.inc();
            log::error!(
                "dropped the event that {:?} has reached {}% of {:?}, which the webhook at {host} \
                 has not taken in 3 days: {cause}",
                payload::account(event),
                event.threshold,
                event.policy
            );
            return NextStep::Finished;
        };
        if self.post_log.is_due() {
            log::warn!(
                "the webhook at {host} did not take an event, which will be retried: {cause}"
            );
        }
        NextStep::RetryAt(now + delay)
    }
}

/// How long an event of this age waits after a failed attempt. `None` if it is given up.
fn retry_delay(attempt: u32, age: Millis, retry_after: Millis) -> Option<Millis> {
    if age >= RETRIED_FOR {
        return None;
    }
    let backoff = FIRST_RETRY.0.saturating_mul(2_u64.saturating_pow(attempt - 1));
    let delay = backoff.max(retry_after.0).min(LONGEST_RETRY.0);
    // Events that failed together should not all come back together.
    Some(Millis(delay + rand::random_range(0..=delay / 10)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retries_slow_down_to_one_an_hour_and_end_after_three_days() {
        for (attempt, asked, seconds) in
            [(1, 0, 5), (3, 0, 20), (1, 90, 90), (1, 99_999, 3_600), (11, 0, 3_600), (99, 0, 3_600)]
        {
            let delay = retry_delay(attempt, Millis::DAY, Millis::SECOND.times(asked)).unwrap();
            assert!((seconds * 1_000..=seconds * 1_100).contains(&delay.0), "{attempt}: {delay}");
        }
        assert_eq!(retry_delay(80, Millis::DAY.times(3), Millis::ZERO), None);
    }
}
