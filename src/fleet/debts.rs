//! Units that were spent without the limiter's knowing, until it can be told.

use hashbrown::HashMap;

use super::Bill;
use crate::prelude::*;
use crate::wire::{Item, Purpose};
use crate::{Time, Units, Window};

/// For each worker. Strangers get a quarter of it, so that they cannot crowd out accounts.
const MAX_DEBTS: usize = 100_000;

/// The units of one window, dated by the first of them.
#[derive(Clone, Copy, Default)]
struct Spell {
    since: Time,
    units: Units,
}

/// For each bill, the latest window and the one before. No algorithm looks further back.
#[derive(Default)]
pub struct Debts(HashMap<Bill, [Spell; 2]>);

impl Debts {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns false if there is no room for the debt.
    pub fn add(&mut self, bill: Bill, window: Window, units: Units, at: Time) -> bool {
        let room = if bill.account().is_some() { MAX_DEBTS } else { MAX_DEBTS / 4 };
        if self.0.len() >= room && !self.0.contains_key(&bill) {
            return false;
        }
        let spells = self.0.entry(bill).or_default();
        let period = window.around(at);
        match spells.iter_mut().find(|spell| spell.units > 0 && period.contains(&spell.since)) {
            Some(spell) => spell.units = spell.units.saturating_add(units),
            None => {
                let oldest = spells.iter_mut().min_by_key(|spell| spell.since);
                oldest.into_iter().for_each(|spell| *spell = Spell { since: at, units });
            }
        }
        true
    }

    /// Lessens a debt that has not been sent yet.
    pub fn reduce(&mut self, bill: &Bill, units: Units) {
        if let Some(latest) = self
            .0
            .get_mut(bill)
            .and_then(|spells| spells.iter_mut().max_by_key(|spell| spell.since))
        {
            latest.units = latest.units.saturating_sub(units);
        }
    }

    /// Moves debts into `items` until that holds about `most`.
    #[inline(never)]
    pub fn collect(&mut self, items: &mut Vec<Item>, most: usize, now: Time) {
        for (bill, spells) in
            self.0.extract_if(|_, _| true).take(most.saturating_sub(items.len()) / 2)
        {
            let owed = spells.into_iter().filter(|spell| spell.units > 0);
            items.extend(
                owed.map(|spell| bill.item(Purpose::Charge(now - spell.since), spell.units)),
            );
        }
    }
}
