//! The event loop: carries out what the modules ask of the host, and runs timers, calls and responses.

use std::cell::RefMut;
use std::time::Duration;

use levee::wire::live::RULES_PATH;
use levee::wire::report::REPORT_PATH;

use super::Harness;
use crate::Outage;
use crate::host::{Call, CallEnd, Effect, Vm};
use crate::network::{refused, timed_out};

/// How many requests one callback may release, if each gets its response at once. Envoy calls the
/// module with each response, and releases the next request from inside that call. So the calls nest,
/// and one more than this overflows V8's stack.
const MAX_NESTED_RESPONSES: usize = 305;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Thread {
    pub proxy: usize,
    pub index: usize,
}

pub enum Event {
    Tick {
        root: u32,
        generation: u64,
    },
    OriginResponds {
        context: u32,
    },
    ClientSends {
        context: u32,
    },
    OriginSends {
        context: u32,
    },
    ClientLeaves {
        context: u32,
    },
    /// A call reaches the limiter. `time_left` is `None` if the caller is no longer waiting for it.
    CallArrives {
        call: Call,
        time_left: Option<Duration>,
    },
    CallEnds {
        root: u32,
        token: u32,
        end: CallEnd,
        grpc_status: Option<u16>,
    },
}

impl Harness {
    pub(super) fn vm(&self, thread: Thread) -> RefMut<'_, Vm> {
        self.proxies[thread.proxy].threads[thread.index].borrow_mut()
    }

    pub(super) fn schedule(&mut self, after: Duration, thread: Thread, event: Event) {
        self.agenda.schedule(self.clock.elapsed.get() + after, (thread, event));
    }

    /// Runs the next event that is due by `until`, if there is one.
    pub(super) fn run_next(&mut self, until: Duration) -> bool {
        let Some((at, (thread, event))) = self.agenda.pop(until) else { return false };
        self.clock.elapsed.set(at);
        self.run(thread, event);
        self.carry_out_effects(thread);
        true
    }

    pub(super) fn carry_out_all_effects(&mut self, proxy: usize) {
        (0..self.proxies[proxy].threads.len())
            .for_each(|index| self.carry_out_effects(Thread { proxy, index }));
    }

    pub(super) fn carry_out_effects(&mut self, thread: Thread) {
        let mut nested = 0;
        let mut respond_at_once = |harness: &mut Harness, context| {
            nested += 1;
            assert!(
                nested <= MAX_NESTED_RESPONSES,
                "the module trapped: it released too many requests in one callback for Envoy's stack"
            );
            harness.run(thread, Event::OriginResponds { context });
        };
        loop {
            let Some(effect) = self.vm(thread).state().effects.pop_front() else { return };
            match effect {
                Effect::Timer { period: Duration::ZERO, .. } => {}
                Effect::Timer { root, generation, period } => {
                    self.schedule(period, thread, Event::Tick { root, generation })
                }
                Effect::Reply { context } => respond_at_once(self, context),
                Effect::Forward { context } => {
                    let duration = self.vm(thread).forward(context);
                    match duration.map(|work| self.time_at_origin(work)) {
                        // An origin that takes no time stands for a `direct_response` route.
                        Some(Duration::ZERO) => respond_at_once(self, context),
                        Some(duration) => {
                            self.schedule(duration, thread, Event::OriginResponds { context })
                        }
                        None => {}
                    }
                }
                Effect::Upload { context, after } => {
                    self.run_after(after, thread, Event::ClientSends { context })
                }
                Effect::Download { context, after } => {
                    self.run_after(after, thread, Event::OriginSends { context })
                }
                Effect::Reset { context } => self.run(thread, Event::ClientLeaves { context }),
                Effect::Call(call) => self.send_call(thread, call),
                Effect::RootDone { root } => self.vm(thread).delete_root(root),
            }
        }
    }

    fn time_at_origin(&mut self, work: Duration) -> Duration {
        let now = self.clock.elapsed.get();
        self.capacity.map_or(work, |capacity| self.origin.add(capacity, work, now))
    }

    fn run_after(&mut self, pause: Duration, thread: Thread, event: Event) {
        if pause.is_zero() { self.run(thread, event) } else { self.schedule(pause, thread, event) }
    }

    fn run(&mut self, thread: Thread, event: Event) {
        match event {
            Event::Tick { root, generation } => {
                let period = self.vm(thread).tick(root, generation);
                if let Some(period) = period {
                    self.schedule(period, thread, event);
                }
            }
            Event::OriginResponds { context } => {
                let ended = self.vm(thread).respond(context);
                self.responses.extend(ended);
            }
            Event::ClientSends { context } => _ = self.vm(thread).upload(context),
            Event::OriginSends { context } => {
                let ended = self.vm(thread).download(context);
                self.responses.extend(ended);
            }
            Event::ClientLeaves { context } => {
                let ended = self.vm(thread).close(context);
                self.responses.extend(ended);
            }
            Event::CallArrives { call, time_left } => self.serve_call(thread, &call, time_left),
            Event::CallEnds { root, token, end, grpc_status } => {
                self.vm(thread).end_call(root, token, end, grpc_status)
            }
        }
    }

    fn transit(&mut self, thread: Thread, call: &Call) -> Option<Duration> {
        let distance = self.network.distances.get(&thread.proxy).copied().unwrap_or_default();
        let transit = self.network.transit(if [REPORT_PATH, RULES_PATH].contains(&&*call.path) {
            &mut self.random_for_reports
        } else {
            &mut self.random
        });
        Some(transit? + distance)
    }

    fn send_call(&mut self, thread: Thread, call: Call) {
        let transit = self
            .transit(thread, &call)
            .filter(|_| self.network.outage != Some(Outage::Partitioned));
        let transit =
            transit.map(|transit| transit + self.central.store_takes(&call, &mut self.random));
        let time_left = transit.and_then(|transit| call.timeout.checked_sub(transit));
        if time_left.is_none() {
            self.end_call(call.timeout, thread, &call, timed_out());
        }
        if let Some(transit) = transit {
            self.schedule(transit, thread, Event::CallArrives { call, time_left });
        }
    }

    fn serve_call(&mut self, thread: Thread, call: &Call, time_left: Option<Duration>) {
        let outage = self.network.outage;
        let response = (outage != Some(Outage::Refused))
            .then(|| self.central.respond(call, &self.clock, &mut self.random))
            .flatten();
        let Some(time_left) = time_left else { return };
        let transit = self.transit(thread, call).filter(|transit| *transit <= time_left);
        match (transit, response, outage) {
            (None, ..) | (_, Some(_), Some(Outage::AnswersLost)) => {
                self.end_call(time_left, thread, call, timed_out())
            }
            (Some(transit), None, _) => self.end_call(transit, thread, call, refused()),
            (Some(transit), Some(_), Some(Outage::Reset)) => {
                self.end_call(transit, thread, call, None)
            }
            (Some(transit), response, _) => self.end_call(transit, thread, call, response),
        }
    }

    fn end_call(&mut self, after: Duration, thread: Thread, call: &Call, end: CallEnd) {
        self.schedule(
            after,
            thread,
            Event::CallEnds {
                root: call.root,
                token: call.token,
                grpc_status: call.grpc_status(&end),
                end,
            },
        );
    }
}
