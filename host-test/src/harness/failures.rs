//! The failures that a test can inject: delays, outages, crashes and wrong clocks.

use std::ops::RangeInclusive;
use std::time::{Duration, SystemTime};

use rand::RngExt;

use super::Harness;
use super::events::{Event, Thread};
use crate::Outage;
use crate::host::Vm;

impl Harness {
    /// Steps every wall clock, forward or back, with no time passing.
    pub fn set_clock(&mut self, time: SystemTime) {
        self.clock.set_wall(time);
    }

    /// Makes one worker of each proxy read the clock this much too early.
    pub fn lag_clock(&mut self, worker: usize, lag: Duration) {
        (0..self.proxies.len())
            .for_each(|proxy| self.vm(Thread { proxy, index: worker }).state().clock_lag = lag);
    }

    /// Has the origin work on at most this many requests at a time, for as long as each
    /// [`takes`](crate::Request::takes), and queue the rest. `None` is any number, as at the start.
    pub fn set_origin_capacity(&mut self, capacity: Option<usize>) {
        self.capacity = capacity;
    }

    /// Makes each call to the limiter, and each response, take a time in this range.
    pub fn set_delay(&mut self, delay: RangeInclusive<Duration>) {
        self.network.delay = delay;
    }

    /// Puts a proxy in another region, from where a call and its response take this much longer together.
    pub fn set_round_trip(&mut self, proxy: usize, round_trip: Duration) {
        self.network.distances.insert(proxy, round_trip / 2);
    }

    /// Serves the keys from an endpoint, where each lookup takes a time in this range. One that takes
    /// over two seconds fails.
    pub fn set_lookup_delay(&mut self, delay: RangeInclusive<Duration>) {
        self.central.directory.set_delay(delay);
    }

    /// Makes the limiter's store take a time in this range over each call, as a distant Redis does.
    /// A wide range stands for swaps that are lost to other replicas and tried again.
    pub fn set_store_delay(&mut self, delay: RangeInclusive<Duration>) {
        self.central.store_delay = delay;
    }

    /// Makes the limiter's store fail every change, or work again. The limiter goes on responding.
    pub fn set_store_failing(&mut self, is_failing: bool) {
        self.central.is_store_failing = is_failing;
    }

    /// Makes the limiter reject calls that use anything added since 0.1.0, or accept them again.
    pub fn set_limiter_older(&mut self, is_older: bool) {
        self.central.is_older = is_older;
    }

    /// Makes the limiter ask for the proxies' policy file and then reject it, as it does a file with
    /// fields from a later release.
    pub fn set_file_unreadable(&mut self, is_unreadable: bool) {
        self.central.is_file_unreadable = is_unreadable;
    }

    /// Loses this share of the calls to the limiter, and of its responses.
    pub fn set_loss(&mut self, share: f64) {
        self.network.loss = share.clamp(0.0, 1.0);
    }

    /// Makes every call fail, or with `None` work again. The limiter itself goes on running.
    pub fn set_outage(&mut self, outage: Option<Outage>) {
        self.network.outage = outage;
        for proxy in &self.proxies {
            proxy.process.borrow_mut().dispatch_failure = outage.and_then(Outage::dispatch_failure);
        }
    }

    /// Stops the limiter gracefully, so that it keeps all usage.
    pub fn stop_limiter(&mut self) {
        self.central.stop();
    }

    /// Kills the limiter. It keeps only what it has written to a [store](crate::Setup::store).
    pub fn kill_limiter(&mut self) {
        self.central.kill();
    }

    /// Starts the limiter if it is not running.
    pub fn start_limiter(&mut self) {
        self.central.start(self.random.random());
    }

    /// Replaces a proxy with a new one. Its open requests end with status 0.
    pub fn crash_proxy(&mut self, proxy: usize) {
        let fresh = self.new_proxy();
        for (index, vm) in
            std::mem::replace(&mut self.proxies[proxy], fresh).threads.iter().enumerate()
        {
            self.clean_up_after_crash(Thread { proxy, index }, &mut vm.borrow_mut());
        }
        self.proxies[proxy].configure(&self.setup.policy).expect("the file was accepted before");
        self.set_outage(self.network.outage);
        self.carry_out_all_effects(proxy);
    }

    /// Replaces one worker's VM, as after a trap. Shared data stays, and its open requests end with
    /// status 0. The module is not told that they ended.
    pub fn crash_worker(&mut self, proxy: usize, worker: usize) {
        let (thread, old) = (
            Thread { proxy, index: worker },
            self.proxies[proxy].rebuild(worker, &self.setup.policy),
        );
        self.clean_up_after_crash(thread, &mut old.borrow_mut());
        self.carry_out_effects(thread);
    }

    /// Ends a crashed VM's requests, and drops its events. Calls that it had sent still reach the limiter.
    fn clean_up_after_crash(&mut self, dead: Thread, vm: &mut Vm) {
        self.agenda.retain(|(thread, event)| match event {
            _ if *thread != dead => true,
            Event::CallArrives { time_left, .. } => {
                *time_left = None;
                true
            }
            _ => false,
        });
        let open = std::mem::take(&mut vm.state().streams);
        self.responses.extend(open.into_values().map(|stream| (stream.ticket, stream.response)));
    }
}
