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
    Reply {
        context: u32,
    },
    /// A root's timer was set anew, which makes `generation` the only one that counts.
    Timer {
        root: u32,
        generation: u64,
        period: Duration,
    },
}

#[derive(Default)]
pub struct Root {
    pub policy: Rc<[u8]>,
    pub tick_period: Duration,
    pub timer_generation: u64,
    pub open_streams: usize,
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
