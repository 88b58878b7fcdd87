//! One request's filter: it passes Envoy's hooks to a lane, and takes the steps that come back.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use levee::Request;
use levee::adapter::Peer;
use levee::response::Reply;
use levee::worker::{Event, Step};

use crate::abi::{Attribute, Body, Filter, HeaderMap};
use crate::lane::{Lane, Ticket};
use crate::plugin::Plugin;
use crate::stream::EnvoyStream;

/// Only Envoy's router sets this, so a client cannot pose as a redirect.
const REDIRECTS_SO_FAR: &str = "num_internal_redirects";

thread_local! {
    /// The requests whose streams have just ended in an internal redirect. Envoy at once starts another
    /// stream, which runs the filters again and takes the request over, so that it is counted once.
    static REDIRECTED: RefCell<Vec<Rc<Redirected>>> = const { RefCell::new(Vec::new()) };
}

/// What becomes of the headers or the piece of a body that a hook has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flow {
    Continue,
    Pause,
    /// A pause after which bytes can be added to the body.
    Hold,
}

struct Redirected {
    lane: Arc<Lane>,
    ticket: Option<Ticket>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    New,
    AwaitingResponse,
    /// It is past being redirected.
    Answered,
    Complete,
}

pub struct HttpStream {
    filter: Filter,
    /// It changes only for a request that is taken over.
    lane: RefCell<Option<Arc<Lane>>>,
    /// `None` while the worker does not follow the request.
    ticket: Cell<Option<Ticket>>,
    phase: Cell<Phase>,
    /// Whether the request or its body is paused, so that the worker may have some of its bytes.
    is_held: Cell<bool>,
    redirected: Cell<Option<Rc<Redirected>>>,
}

impl HttpStream {
    /// Without a plugin, the filter lets everything through.
    pub fn new(plugin: Option<&Plugin>, filter: Filter) -> HttpStream {
        HttpStream {
            lane: RefCell::new(plugin.and_then(|plugin| plugin.lane(filter.worker())).cloned()),
            filter,
            ticket: Cell::new(None),
            phase: Cell::new(Phase::New),
            is_held: Cell::new(false),
            redirected: Cell::new(None),
        }
    }

    pub fn filter(&self) -> &Filter {
        &self.filter
    }

    pub fn on_event(&self, event: Event, is_end: bool) -> Flow {
        match event {
            Event::RequestHeaders => self.phase.set(Phase::AwaitingResponse),
            Event::ResponseHeaders => self.phase.set(Phase::Answered),
            _ => {}
        }
        let is_new = event == Event::RequestHeaders && !self.take_over_redirect();
        if !is_new && (self.ticket.get().is_none() || event == Event::RequestHeaders) {
            return Flow::Continue;
        }
        let step = self.handle(event, is_end);
        self.take_step(step)
    }

    pub fn on_wake(&self) {
        if self.ticket.get().is_some()
            && self.take_step(self.handle(Event::Woken, false)) == Flow::Continue
        {
            self.filter.resume_request();
        }
    }

    pub fn on_complete(&self) {
        let may_be_redirected = self.phase.replace(Phase::Complete) == Phase::AwaitingResponse;
        let details = || self.filter.attribute(Attribute::ResponseDetails).unwrap_or_default();
        if may_be_redirected && details() == b"internal_redirect" {
            self.hand_over();
        } else if self.ticket.get().is_some() {
            self.handle(Event::End, true);
        }
    }

    fn handle(&self, event: Event, is_end: bool) -> Step {
        let lane = self.lane.borrow();
        let Some(lane) = lane.as_ref() else { return Step::Continue };
        let stream = EnvoyStream::new(&self.filter, lane.file(), event, is_end);
        if event == Event::RequestHeaders && lane.file().config.counts_certificates {
            // Envoy vouches for a certificate only on its first connection, where no request may
            // match the policy. Asking now has it remembered for the sessions that resume this one.
            stream.certificate();
        }
        let Some(handled) = lane.handle(self.ticket.take(), event, &stream, || self.filter.waker())
        else {
            // After a panic a request goes on unlimited. One that was paused may have lost bytes, and is reset.
            return if self.is_held.get() { Step::Reset } else { Step::Continue };
        };
        self.ticket.set(handled.ticket);
        if !matches!(event, Event::ResponseHeaders | Event::ResponseBody) {
            self.is_held.set(handled.step != Step::Continue);
        }
        handled.step
    }

    /// Acts on the stream, short of resuming one that goes on as it is.
    fn take_step(&self, step: Step) -> Flow {
        match step {
            Step::Continue | Step::Close => return Flow::Continue,
            Step::Hold => return Flow::Hold,
            Step::Wait | Step::ReadBody => {}
            Step::Respond(reply) => self.respond(reply),
            Step::SendToOrigin(bytes) => {
                self.filter.append_to_body(Body::HeldRequest, &bytes);
                self.filter.resume_request();
            }
            Step::SendToClient(bytes) => {
                self.filter.append_to_body(Body::HeldResponse, &bytes);
                self.filter.resume_response();
            }
            Step::Reset => self.filter.reset(),
        }
        Flow::Pause
    }

    fn respond(&self, mut reply: Reply) {
        self.phase.set(Phase::Answered);
        // Envoy turns the reply into a gRPC one by itself, but would give it the status OK.
        let kind = self.filter.header(HeaderMap::Request, "content-type").unwrap_or_default();
        if kind == b"application/grpc" || kind.starts_with(b"application/grpc+") {
            reply.headers.push(("grpc-status", reply.grpc_status.to_string()));
        }
        self.filter.respond(reply.status, &reply.headers, &reply.body, reply.details);
    }

    fn hand_over(&self) {
        let (Some(lane), ticket) = (self.lane.take(), self.ticket.take()) else { return };
        ticket.inspect(|ticket| lane.forget_waker(*ticket));
        let redirected = Rc::new(Redirected { lane, ticket });
        REDIRECTED.with_borrow_mut(|all| all.push(Rc::clone(&redirected)));
        self.redirected.set(Some(redirected));
    }

    /// Filters run in the same order for both streams, so the first that was handed over is this one's.
    fn take_over_redirect(&self) -> bool {
        let first = REDIRECTED.with_borrow_mut(|all| {
            let may_take = !all.is_empty() && self.lane.borrow().is_some();
            (may_take && self.filter.has_state(REDIRECTS_SO_FAR)).then(|| all.remove(0))
        });
        let Some(request) = first else { return false };
        self.lane.replace(Some(Arc::clone(&request.lane)));
        self.ticket.set(request.ticket);
        true
    }
}

/// Ends a redirected request that no new stream has taken over.
impl Drop for HttpStream {
    fn drop(&mut self) {
        let Some(own) = self.redirected.take() else { return };
        let untaken = REDIRECTED
            .with_borrow_mut(|all| all.extract_if(.., |other| Rc::ptr_eq(other, &own)).count());
        if untaken > 0 && own.ticket.is_some() {
            own.lane.handle(own.ticket, Event::End, &Peer(Vec::new()), || self.filter.waker());
        }
    }
}
