//! One thread's instance of the module, and the order in which Envoy calls it.

mod bodies;
mod sockets;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use wasmtime::{Instance, Store, TypedFunc, WasmParams, WasmResults};

use super::process::{Clock, Process};
use super::state::{CallEnd, Effect, Root, State};
use super::stream::{Phase, Stream};
use super::{Host, Program, Tunnel, pairs};
use crate::{Request, Response, Ticket};

const CONTINUE: u32 = 0;

/// A callback, if the module exports it.
struct Export<P, R>(Option<TypedFunc<P, R>>);

impl<P: WasmParams, R: WasmResults> Export<P, R> {
    fn find(instance: Instance, store: &mut Store<State>, name: &str) -> Export<P, R> {
        Export(instance.get_typed_func(store, name).ok())
    }

    fn call(&self, store: &mut Store<State>, context: u32, arguments: P) -> Option<R> {
        (store.data_mut().context, store.data_mut().called) = (context, context);
        let result = self.0.as_ref()?.call(&mut *store, arguments);
        Some(result.unwrap_or_else(|trap| {
            let process = store.data().process.borrow();
            panic!("the module trapped: {trap:?}\nIts last log line: {:?}", process.logs.last())
        }))
    }
}

pub struct Vm {
    store: Store<State>,
    last_context: u32,
    /// The root that new requests go to. Older ones live until their requests end.
    current_root: u32,
    /// The network filter's root context. It is 0 until the first connection creates it.
    connection_root: u32,
    on_context_create: Export<(u32, u32), ()>,
    on_vm_start: Export<(u32, u32), u32>,
    on_configure: Export<(u32, u32), u32>,
    on_tick: Export<u32, ()>,
    on_new_connection: Export<u32, u32>,
    on_request_headers: Export<(u32, u32, u32), u32>,
    on_request_body: Export<(u32, u32, u32), u32>,
    on_response_body: Export<(u32, u32, u32), u32>,
    on_response_headers: Export<(u32, u32, u32), u32>,
    on_response_trailers: Export<(u32, u32), u32>,
    on_call_response: Export<(u32, u32, u32, u32, u32), ()>,
    on_log: Export<u32, ()>,
    on_done: Export<u32, u32>,
    on_delete: Export<u32, ()>,
}

impl Vm {
    pub fn new(program: &Program, process: Rc<RefCell<Process>>, clock: Rc<Clock>) -> Vm {
        let state = State {
            process,
            clock,
            clock_lag: Duration::ZERO,
            roots: Default::default(),
            streams: Default::default(),
            context: 0,
            called: 0,
            last_token: 0,
            metric_handles: 0,
            call_end: None,
            grpc_status: None,
            effects: Default::default(),
            guest: None,
            outgoing: Vec::new(),
        };
        let mut store = Store::new(program.0.module().engine(), state);
        let instance = program.0.instantiate(&mut store).expect("the module should instantiate");
        let memory =
            instance.get_memory(&mut store, "memory").expect("the module should export its memory");
        let malloc =
            instance.get_typed_func(&mut store, "malloc").expect("the module should export malloc");
        store.data_mut().guest = Some(Rc::new((memory, malloc)));
        Export::<(), ()>::find(instance, &mut store, "_initialize").call(&mut store, 0, ());
        Vm {
            last_context: 0,
            current_root: 0,
            connection_root: 0,
            on_new_connection: Export::find(instance, &mut store, "proxy_on_new_connection"),
            on_context_create: Export::find(instance, &mut store, "proxy_on_context_create"),
            on_vm_start: Export::find(instance, &mut store, "proxy_on_vm_start"),
            on_configure: Export::find(instance, &mut store, "proxy_on_configure"),
            on_tick: Export::find(instance, &mut store, "proxy_on_tick"),
            on_request_headers: Export::find(instance, &mut store, "proxy_on_request_headers"),
            on_request_body: Export::find(instance, &mut store, "proxy_on_request_body"),
            on_response_body: Export::find(instance, &mut store, "proxy_on_response_body"),
            on_response_headers: Export::find(instance, &mut store, "proxy_on_response_headers"),
            on_response_trailers: Export::find(instance, &mut store, "proxy_on_response_trailers"),
            on_call_response: Export::find(instance, &mut store, "proxy_on_http_call_response"),
            on_log: Export::find(instance, &mut store, "proxy_on_log"),
            on_done: Export::find(instance, &mut store, "proxy_on_done"),
            on_delete: Export::find(instance, &mut store, "proxy_on_delete"),
            store,
        }
    }

    pub fn state(&mut self) -> &mut State {
        self.store.data_mut()
    }

    fn host(&self) -> Host {
        self.store.data().process.borrow().host
    }

    pub fn memory_bytes(&self) -> usize {
        self.store.data().guest.as_ref().map_or(0, |guest| guest.0.data_size(&self.store))
    }

    /// Makes a new root for `policy`, and returns whether the module accepted it.
    pub fn configure(&mut self, policy: &Rc<[u8]>) -> bool {
        let (root, accepted) = self.create_root(policy);
        let accepted = accepted || self.host() == Host::FastEdge;
        let unused = match accepted {
            true => [
                std::mem::replace(&mut self.current_root, root),
                std::mem::take(&mut self.connection_root),
            ],
            false => [root, 0],
        };
        unused.into_iter().for_each(|root| self.retire_if_drained(root));
        accepted
    }

    fn create_root(&mut self, policy: &Rc<[u8]>) -> (u32, bool) {
        let root = self.create_context(0, |state, id| {
            state.roots.insert(id, Root { policy: Rc::clone(policy), ..Root::default() });
        });
        self.on_vm_start.call(&mut self.store, root, (root, 0));
        (
            root,
            self.on_configure.call(&mut self.store, root, (root, policy.len() as u32)) != Some(0),
        )
    }

    /// Runs a timer's tick, and returns the time until the next. A tick that was scheduled before the
    /// module last set the timer is dropped.
    pub fn tick(&mut self, root: u32, generation: u64) -> Option<Duration> {
        let period = |state: &mut State| {
            state
                .roots
                .get(&root)
                .filter(|root| root.timer_generation == generation)
                .map(|root| root.tick_period)
        };
        period(self.state())?;
        self.on_tick.call(&mut self.store, root, root);
        period(self.state())
    }

    /// Gives the module a request, and returns its context.
    pub fn open(&mut self, ticket: Ticket, request: Request, use_remote_address: bool) -> u32 {
        self.open_with(ticket, request, use_remote_address, None)
    }

    /// The same, and with a `tunnel` the request is a WebSocket's handshake.
    pub fn open_with(
        &mut self,
        ticket: Ticket,
        request: Request,
        use_remote_address: bool,
        tunnel: Option<Rc<RefCell<Tunnel>>>,
    ) -> u32 {
        let is_end = request.body.is_empty() && tunnel.is_none();
        let (is_connection, header_count) = (request.is_connection, request.headers.len() as u32);
        if is_connection && self.connection_root == 0 {
            let policy = Rc::clone(&self.store.data().roots[&self.current_root].policy);
            self.connection_root = self.create_root(&policy).0;
        }
        let root = if is_connection { self.connection_root } else { self.current_root };
        let leaves_at_once = request.patience == Some(Duration::ZERO);
        let first_pause = request.body.first().map(|chunk| chunk.after);
        let context = self.create_context(root, |state, id| {
            let mut stream =
                Stream::new(ticket, root, state.clock.elapsed.get(), request, use_remote_address);
            stream.tunnel = tunnel;
            state.streams.insert(id, stream);
            state.roots.entry(root).and_modify(|root| root.open_streams += 1);
        });
        // Envoy logs such a stream without ever having shown its headers.
        if leaves_at_once {
            return context;
        }
        let action = match is_connection {
            true => self.on_new_connection.call(&mut self.store, context, context),
            false => {
                let arguments = (context, header_count, is_end.into());
                self.on_request_headers.call(&mut self.store, context, arguments)
            }
        };
        if action.unwrap_or(CONTINUE) == CONTINUE
            && self.state().streams[&context].phase == Phase::Held
        {
            self.state().effects.push_back(Effect::Forward { context });
        }
        if let Some(after) = first_pause {
            self.state().effects.push_back(Effect::Upload { context, after });
        }
        context
    }

    pub fn has_forwarded(&mut self, context: u32) -> bool {
        self.state().streams.get(&context).is_some_and(|stream| stream.response.forwarded)
    }

    /// Passes on what the module has held of a request. Once that is all of it, returns how long the
    /// origin will take.
    pub fn forward(&mut self, context: u32) -> Option<Duration> {
        let now = self.state().clock.elapsed.get();
        let stream = self.state().streams.get_mut(&context)?;
        assert!(stream.is_held(), "the module resumed a request that it did not hold");
        if stream.phase == Phase::Held {
            stream.phase = Phase::Forwarded;
            stream.response.tags = stream.policies_in("x-levee-exceeded");
            stream.response.overage = stream.policies_in("x-levee-overage");
        }
        if stream.upload.is_some() && !self.forward_body(context)? {
            return None;
        }
        let stream = self.state().streams.get_mut(&context)?;
        (stream.response.forwarded, stream.response.delay) = (true, now - stream.started);
        Some(stream.request.duration)
    }

    /// Shows the module the headers of the origin's response, or of its own local reply. Returns the
    /// response if that ends the stream.
    pub fn respond(&mut self, context: u32) -> Option<(Ticket, Response)> {
        let now = self.state().clock.elapsed.get();
        if self.host() == Host::TrafficServer {
            self.read_reply_late(context);
        }
        let stream = self.state().streams.get_mut(&context)?;
        match stream.phase {
            _ if stream.request.is_connection => return self.close(context),
            Phase::Forwarded => stream.take_origin_response(),
            _ => stream.response.delay = now - stream.started,
        }
        (stream.phase, stream.response.latency) = (Phase::Responding, now - stream.started);
        let (header_count, trailer_count) = stream.field_counts();
        let tunnel = stream.tunnel.clone().filter(|_| stream.response.status == 101);
        let is_end = u32::from(
            trailer_count == 0 && stream.request.origin_body.is_empty() && tunnel.is_none(),
        );
        self.on_response_headers.call(&mut self.store, context, (context, header_count, is_end));
        if let Some(tunnel) = tunnel {
            tunnel.borrow_mut().response = Some(self.state().streams[&context].response.clone());
            return None;
        }
        self.go_on_responding(context)
    }

    /// Waits for the next piece of the origin's body, or else shows any trailers and ends the stream.
    fn go_on_responding(&mut self, context: u32) -> Option<(Ticket, Response)> {
        let stream = self.state().streams.get_mut(&context)?;
        if let Some(after) = stream.request.origin_body.first().map(|chunk| chunk.after) {
            self.state().effects.push_back(Effect::Download { context, after });
            return None;
        }
        let (_, trailer_count) = stream.field_counts();
        if trailer_count > 0 {
            stream.phase = Phase::Trailing;
            self.on_response_trailers.call(&mut self.store, context, (context, trailer_count));
        }
        self.close(context)
    }

    /// Ends a stream, at whatever point it has reached.
    pub fn close(&mut self, context: u32) -> Option<(Ticket, Response)> {
        self.state().streams.get(&context)?;
        self.on_log.call(&mut self.store, context, context);
        self.on_done.call(&mut self.store, context, context);
        self.on_delete.call(&mut self.store, context, context);
        let mut stream = self.state().streams.remove(&context)?;
        if let Some(tunnel) = &stream.tunnel {
            tunnel.borrow_mut().has_ended = true;
        }
        if !stream.response.chunks.is_empty() {
            stream.response.body = String::from_utf8_lossy(&stream.response.chunks.concat()).into();
        }
        self.state().roots.entry(stream.root).and_modify(|root| root.open_streams -= 1);
        self.retire_if_drained(stream.root);
        Some((stream.ticket, stream.response))
    }

    /// Ends a call, unless its root has gone.
    pub fn end_call(&mut self, root: u32, token: u32, end: CallEnd, grpc_status: Option<u16>) {
        let end = if grpc_status.is_some() { Some((200, Vec::new())) } else { end };
        if self.state().roots.contains_key(&root) {
            let (headers, body_size) =
                end.as_ref().map_or((0, 0), |(_, body)| (2, body.len() as u32));
            (self.state().call_end, self.state().grpc_status) = (end, grpc_status);
            self.on_call_response.call(&mut self.store, root, (root, token, headers, body_size, 0));
            self.state().call_end = None;
        }
    }

    pub fn delete_root(&mut self, root: u32) {
        self.on_delete.call(&mut self.store, root, root);
        self.state().roots.remove(&root);
    }

    /// Traffic Server keeps a pointer to a local reply's headers, and reads them after the callback returns.
    fn read_reply_late(&mut self, context: u32) -> Option<()> {
        let place = self.state().streams.get(&context)?.reply_headers_at.clone()?;
        let memory = self.store.data().guest.as_ref()?.0;
        let headers = pairs::decode(&memory.data(&self.store)[place]);
        self.state().streams.get_mut(&context)?.response.headers = headers;
        Some(())
    }

    fn create_context(&mut self, parent: u32, register: impl FnOnce(&mut State, u32)) -> u32 {
        self.last_context += 1;
        let id = self.last_context;
        register(self.state(), id);
        self.on_context_create.call(&mut self.store, id, (id, parent));
        id
    }

    fn retire_if_drained(&mut self, id: u32) {
        let is_current = id == self.current_root || id == self.connection_root;
        if let Some(root) =
            self.state().roots.get_mut(&id).filter(|root| !is_current && root.open_streams == 0)
        {
            root.is_ending = true;
            if self.on_done.call(&mut self.store, id, id) != Some(0) {
                self.delete_root(id);
            }
        }
    }
}
