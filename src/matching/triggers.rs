//! Finds the policies whose `when` may hold for a request, without looking at the others.
//!
//! One entry of each `when` is its trigger. All the triggers on one part share a table of exact values, and
//! one pass of Aho-Corasick over the longest piece of each wildcard. A trigger may fire for a request that
//! its entry does not accept, but never fails to fire for one that it does.

use alloc::collections::BTreeMap;

use aho_corasick::Input;
use aho_corasick::automaton::Automaton;
use aho_corasick::nfa::contiguous::NFA;
use hashbrown::HashMap;

use super::Caller;
use super::values::Values;
use crate::config::{Entry, Policy};
use crate::prelude::*;
use crate::request::Request;
use crate::request::address::Networks;
use crate::request::key::Part;

/// A longer piece is cut to this. It bounds the automaton's size, and how many pieces can end at one byte.
const MAX_PIECE_BYTES: usize = 24;

#[derive(Clone, Debug, Default)]
pub struct Triggers {
    /// The networks of all triggers on `ip`, and their policies.
    networks: Networks,
    by_address: Vec<usize>,
    by_text: Vec<TextTriggers>,
}

/// The triggers on one part. Each list of numbers has the positions of policies.
#[derive(Clone, Debug)]
struct TextTriggers {
    part: Part,
    by_presence: Vec<usize>,
    by_value: HashMap<Vec<u8>, Vec<usize>>,
    pieces: Option<NFA>,
    /// For each of the automaton's patterns, its policies, and the number of the last request that had it.
    by_piece: Vec<(Vec<usize>, u64)>,
    requests: u64,
}

/// The entry that stands for a policy's `when`, if one can.
pub fn trigger_of(policy: &Policy) -> Option<&Entry> {
    let can_fire = |entry: &&Entry| match entry.part {
        // A segment is read by its own policy's routes, so triggers could not share it.
        Part::Account | Part::Body(_) | Part::PathSegment(_) => false,
        Part::Ip => !entry.accepts_present,
        _ => !entry.accepts_absent,
    };
    let entries = policy.when.as_ref()?.entries();
    entries.iter().filter(can_fire).min_by_key(|entry| accepts_any_text(entry))
}

fn accepts_any_text(entry: &Entry) -> bool {
    entry.accepts_present
        || entry.wildcards.iter().any(|wildcard| wildcard.longest_piece().is_empty())
}

impl Triggers {
    pub fn new(policies: &[Policy]) -> Triggers {
        let (mut networks, mut by_address) = (Vec::new(), Vec::new());
        let mut by_part: BTreeMap<&Part, Vec<(usize, &Entry)>> = BTreeMap::new();
        for (position, policy) in policies.iter().enumerate() {
            match trigger_of(policy) {
                Some(entry) if entry.part == Part::Ip => {
                    networks.extend(entry.networks.as_slice());
                    by_address.push(position);
                }
                Some(entry) => by_part.entry(&entry.part).or_default().push((position, entry)),
                None => {}
            }
        }
        let by_text = by_part.iter().map(|(part, entries)| TextTriggers::new(part, entries));
        Triggers { networks: Networks::new(networks), by_address, by_text: by_text.collect() }
    }

    /// Replaces `fired` with the sorted positions of the policies whose trigger fires.
    pub fn find(
        &mut self,
        caller: &Caller<impl Request>,
        values: &mut Values,
        fired: &mut Vec<usize>,
    ) {
        fired.clear();
        if !self.by_address.is_empty()
            && caller.address().is_none_or(|address| self.networks.contains(address))
        {
            fired.extend(&self.by_address);
        }
        for triggers in &mut self.by_text {
            triggers.find(caller, values, fired);
        }
        fired.sort_unstable();
        fired.dedup();
    }
}

impl TextTriggers {
    fn new(part: &Part, entries: &[(usize, &Entry)]) -> TextTriggers {
        let mut by_presence = Vec::new();
        let mut by_value: HashMap<Vec<u8>, Vec<usize>> = HashMap::new();
        let mut by_piece: HashMap<&[u8], Vec<usize>> = HashMap::new();
        for &(policy, entry) in entries {
            if accepts_any_text(entry) {
                by_presence.push(policy);
                continue;
            }
            for value in &entry.exact {
                by_value.entry(value.clone()).or_default().push(policy);
            }
            for wildcard in &entry.wildcards {
                let piece = wildcard.longest_piece();
                let piece = piece.get(..MAX_PIECE_BYTES).unwrap_or(piece);
                by_piece.entry(piece).or_default().push(policy);
            }
        }
        let (pieces, by_piece): (Vec<_>, Vec<_>) =
            by_piece.into_iter().map(|(piece, policies)| (piece, (policies, 0))).unzip();
        let mut automaton = None;
        if !pieces.is_empty() {
            automaton = NFA::builder().prefilter(false).build(pieces).ok();
        }
        if automaton.is_none() {
            by_presence.extend(by_piece.iter().flat_map(|(policies, _)| policies));
        }
        let part = part.clone();
        TextTriggers { part, by_presence, by_value, pieces: automaton, by_piece, requests: 0 }
    }

    fn find(&mut self, caller: &Caller<impl Request>, values: &mut Values, fired: &mut Vec<usize>) {
        self.requests += 1;
        let readings = values.of(&self.part, caller);
        if readings.values().next().is_some() {
            fired.extend(&self.by_presence);
        }
        for value in readings.values() {
            // A client can repeat a value thousands of times, and each policy needs to be listed only once.
            if let Some(policies) = self.by_value.get(value) {
                fired.extend(policies);
                fired.sort_unstable();
                fired.dedup();
            }
            let Some(pieces) = &self.pieces else { continue };
            let Ok(found) = pieces.try_find_overlapping_iter(Input::new(value)) else { continue };
            for piece in found {
                if let Some((policies, seen_in)) = self.by_piece.get_mut(piece.pattern().as_usize())
                    && *seen_in != self.requests
                {
                    *seen_in = self.requests;
                    fired.extend(&*policies);
                }
            }
        }
    }
}
