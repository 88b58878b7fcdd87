//! The calls that no decision depends on: reports of traffic, and questions for live rules and the usage page.
//! One that fails does not count against the limiter.

use alloc::collections::VecDeque;

use super::calls::{Call, CallId};
use crate::prelude::*;
use crate::request::StreamId;
use crate::time::Millis;
use crate::wire::live::{RULES_PATH, RulesQuestion};
use crate::wire::report::{REPORT_PATH, Report, USAGE_PATH, UsageQuestion};
use crate::wire::{self, TermsForm};

/// No request waits for a report, so it can have longer than a decision.
const REPORT_TIMEOUT: Millis = Millis(2_000);
/// The response with all live rules can have half a megabyte.
const RULES_TIMEOUT: Millis = Millis(4_000);
/// Each open question takes a connection from the limiter's cluster, and must leave room for decisions.
const MAX_OPEN_QUESTIONS: usize = 16;
const MAX_WAITING_QUESTIONS: usize = 512;

/// What a call was for.
#[derive(Clone, Copy)]
pub enum SideCall {
    Report,
    Rules,
    UsagePage(StreamId),
}

#[derive(Default)]
pub struct SideCalls {
    open: Vec<(CallId, SideCall)>,
    questions: VecDeque<(StreamId, UsageQuestion, Option<TermsForm>)>,
    last_number: u32,
}

impl SideCalls {
    pub fn report(&mut self, report: &Report) -> Call {
        Call {
            id: self.open(SideCall::Report),
            path: REPORT_PATH,
            body: wire::encode(&[], report),
            timeout: REPORT_TIMEOUT,
        }
    }

    pub fn is_reporting(&self) -> bool {
        self.open.iter().any(|(_, purpose)| matches!(purpose, SideCall::Report))
    }

    pub fn ask_for_rules(&mut self, question: &RulesQuestion) -> Call {
        Call {
            id: self.open(SideCall::Rules),
            path: RULES_PATH,
            body: wire::encode(&[], question),
            timeout: RULES_TIMEOUT,
        }
    }

    /// Returns false if too many questions wait already.
    pub fn ask_usage(
        &mut self,
        stream: StreamId,
        question: UsageQuestion,
        terms: Option<TermsForm>,
    ) -> bool {
        let has_room = self.questions.len() < MAX_WAITING_QUESTIONS;
        if has_room {
            self.questions.push_back((stream, question, terms));
        }
        has_room
    }

    /// The next question, if it is its turn.
    pub fn poll_call(&mut self) -> Option<Call> {
        let is_question =
            |(_, purpose): &&(CallId, SideCall)| matches!(purpose, SideCall::UsagePage(_));
        if self.questions.is_empty()
            || self.open.iter().filter(is_question).count() >= MAX_OPEN_QUESTIONS
        {
            return None;
        }
        let (stream, question, terms) = self.questions.pop_front()?;
        let id = self.open(SideCall::UsagePage(stream));
        Some(Call {
            id,
            path: USAGE_PATH,
            body: wire::encode_question(&question, terms.as_ref()),
            timeout: question.timeout,
        })
    }

    pub fn close(&mut self, id: CallId) -> Option<SideCall> {
        let index = self.open.iter().position(|(open, _)| *open == id)?;
        Some(self.open.swap_remove(index).1)
    }

    /// Gives up the questions that have not been sent, and returns their streams.
    pub fn take_waiting(&mut self) -> Vec<StreamId> {
        self.questions.drain(..).map(|(stream, ..)| stream).collect()
    }

    fn open(&mut self, purpose: SideCall) -> CallId {
        self.last_number = self.last_number.wrapping_add(1);
        self.open.push((CallId::Side(self.last_number), purpose));
        CallId::Side(self.last_number)
    }
}
