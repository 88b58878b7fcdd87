//! Clears this proxy's counters when an operator resets an account or unblocks a client. All workers hear
//! of it, and the first to take it on does the work.

use crate::exchange::Context;
use crate::live::{self, Feed};
use crate::local::CounterStore;
use crate::prelude::*;
use crate::wire;
use crate::wire::live::{Effect, Target};
use crate::wire::report::Reset;

/// The resets that the limiter last announced, which have been carried out.
#[derive(Default)]
pub struct Resets(Vec<Reset>);

impl Resets {
    /// The response to a report lists the accounts whose usage an operator has cleared lately.
    pub fn carry_out<S: CounterStore>(
        &mut self,
        response: Option<&[u8]>,
        context: &mut Context<S>,
    ) {
        let Some(resets) = response.and_then(wire::decode::<Vec<Reset>>) else { return };
        let Context { config, local, now, .. } = context;
        for reset in resets.iter().filter(|reset| !self.0.contains(reset)) {
            if local.take_on("reset", reset.number, *now) {
                local.reset(reset.account, config, *now);
            }
        }
        self.0 = resets;
    }
}

/// One unblock can touch thousands of counters, so a tick carries out only one.
pub fn carry_out_an_unblock<S: CounterStore>(feed: &mut Feed, context: &mut Context<S>) {
    let Context { config, local, now, .. } = context;
    while let Some(rule) = feed.next_unblock() {
        if !local.take_on("unblock", rule.id.into(), *now) {
            continue;
        }
        match rule.effect {
            Effect::Unblock(Target::Network(network)) => {
                local.unblock_network(network, live::MAX_UNBLOCKED, config, *now);
            }
            Effect::Unblock(Target::Account(account)) => {
                local.unblock_account(account, config, *now);
            }
            _ => {}
        }
        return;
    }
}
