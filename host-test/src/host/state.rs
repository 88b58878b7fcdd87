//! What the host keeps for one VM.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use wasmtime::{Memory, TypedFunc};

use super::process::{Clock, Process};
use super::stream::Stream;

/// Something that the module asked for. As in Envoy, it happens only after the module returns.
#[derive(Debug)]
pub enum Effect {
    Forward {
        context: u32,
    },
    /// The client is to send the next piece of its body.
    Upload {
        context: u32,
        after: Duration,
    },
    /// The same for the origin.
    Download {
        context: u32,
        after: Duration,
    },
    Reply {
        context: u32,
    },
    Reset {
        context: u32,
    },
    Call(Call),
    /// A root context that had delayed its shutdown can now be deleted.
    RootDone {
        root: u32,
    },
    /// A root context set its timer. Ticks from before this `generation` no longer run.
    Timer {
        root: u32,
        generation: u64,
        period: Duration,
    },
}

/// An HTTP call to the limiter.
#[derive(Debug)]
pub struct Call {
    pub root: u32,
    pub token: u32,
    pub path: String,
    pub authorization: String,
    pub is_grpc: bool,
    pub body: Vec<u8>,
    pub timeout: Duration,
}

/// A status and a body, or `None` for a call that was reset after its headers.
pub type CallEnd = Option<(u16, Vec<u8>)>;

impl Call {
    /// The `grpc-status` of a failed gRPC call. Envoy and gRPC servers send it with HTTP status 200 and
    /// no body.
    pub fn grpc_status(&self, end: &CallEnd) -> Option<u16> {
        match end.as_ref().filter(|_| self.is_grpc)?.0 {
            200 => None,
            401 => Some(16),
            503 => Some(14),
            504 => Some(4),
            _ => Some(3),
        }
    }
}

#[derive(Default)]
pub struct Root {
    pub policy: Rc<[u8]>,
    pub tick_period: Duration,
    pub timer_generation: u64,
    pub open_streams: usize,
    /// The host has asked this root context to shut down, and the module has delayed that.
    pub is_ending: bool,
}

pub struct State {
    pub process: Rc<RefCell<Process>>,
    pub clock: Rc<Clock>,
    /// How far this thread's reading of the clock lags.
    pub clock_lag: Duration,
    pub roots: FxHashMap<u32, Root>,
    pub streams: FxHashMap<u32, Stream>,
    /// The context that host calls act on.
    pub context: u32,
    /// The context that the running callback is for.
    pub called: u32,
    pub last_token: u32,
    /// How many times this VM has defined a metric. Envoy allocates a handle each time, even for a name
    /// that it already has.
    pub metric_handles: usize,
    /// The limiter's response, while the module's callback for it runs.
    pub call_end: CallEnd,
    pub grpc_status: Option<u16>,
    pub effects: VecDeque<Effect>,
    /// The module's memory and allocator, once it is instantiated.
    pub guest: Option<Rc<(Memory, TypedFunc<u32, u32>)>>,
    /// Holds a value on its way into the module.
    pub outgoing: Vec<u8>,
}

impl State {
    pub fn stream(&mut self) -> Option<&mut Stream> {
        self.streams.get_mut(&self.context)
    }

    pub fn root_id(&self) -> u32 {
        self.streams.get(&self.context).map_or(self.context, |stream| stream.root)
    }
}
