//! What one thread keeps for one policy file, and how it reports to the host.

use levee::edge::{Edge, Tally};
use levee::table::Table;
use levee::{Config, Span, Time, Verdict};

use crate::host::{self, Level, Shared};
use crate::request::HostRequest;

/// How far metrics may lag under load.
const REPORT_INTERVAL: Span = Span(100);

pub struct Worker {
    pub root: u32,
    pub edge: Edge,
    /// The host's id for each position in the tally.
    metrics: Vec<Option<u32>>,
    is_ticking: bool,
}

impl Worker {
    /// The error names what the host lacks.
    pub fn start(root: u32, config: Config) -> Result<Worker, &'static str> {
        let name = match &config.table_name {
            Some(name) => name.clone().into_bytes(),
            None => host::property(b"plugin_name").unwrap_or_default(),
        };
        let secret = host::random().ok_or("source of randomness")?;
        let table =
            Table::open(&Shared, &name, config.slots, secret, host::now()).ok_or("shared data")?;
        if !config.notes.is_empty() && table.claim(&Shared, "notes", config.digest) {
            config.notes.iter().for_each(|note| host::log(Level::Warn, &note.to_string()));
        }

        let metrics =
            Tally::names(&config.policies).map(|name| host::define_counter(&name)).collect();
        Ok(Worker { root, edge: Edge::new(config, table), metrics, is_ticking: false })
    }

    pub fn decide(&mut self, now: Time) -> Verdict {
        let verdict = self.edge.decide(&HostRequest::default(), &Shared, now);
        // A quiet worker reports at once and has no timer. A busy one reports on ticks.
        if !self.is_ticking && !self.edge.tally.is_empty() {
            self.report();
            self.set_ticking(true);
        }
        verdict
    }

    pub fn tick(&mut self) {
        if self.edge.tally.is_empty() {
            self.set_ticking(false);
        }
        self.report();
    }

    #[inline(never)]
    pub fn report(&mut self) {
        let Edge { tally, table, config, .. } = &mut self.edge;
        tally.drain(|position, count, event| {
            if let Some(&Some(metric)) = self.metrics.get(position) {
                host::increment_counter(metric, count);
            }
            // Once for each proxy and policy file, so that a flood cannot fill the log.
            if let Some((topic, advice)) =
                event.and_then(|event| Some((event.name(), event.advice()?)))
                && table.claim(&Shared, topic, config.digest)
            {
                host::log(Level::Warn, advice);
            }
        });
    }

    fn set_ticking(&mut self, is_ticking: bool) {
        self.is_ticking = is_ticking;
        host::set_tick_period(if is_ticking { REPORT_INTERVAL } else { Span::ZERO });
    }
}
