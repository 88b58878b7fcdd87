//! Shows the module the bytes of a WebSocket.

use super::{CONTINUE, Vm};
use crate::host::tunnel::Toward;

impl Vm {
    /// Takes bytes from one end of a socket. `None` if the socket has ended.
    pub fn relay(&mut self, context: u32, toward: Toward, bytes: &[u8]) -> Option<()> {
        let stream = self.state().streams.get_mut(&context)?;
        let tunnel = stream.tunnel.clone()?;
        let chunk = tunnel.borrow_mut().toward(toward).show(bytes);
        let arguments = (context, chunk.len() as u32, 0);
        stream.chunk = Some(chunk);
        let callback = match toward {
            Toward::Origin => &self.on_request_body,
            Toward::Client => &self.on_response_body,
        };
        let status = callback.call(&mut self.store, context, arguments).unwrap_or(CONTINUE);
        let chunk = self.state().streams.get_mut(&context)?.chunk.take()?;
        tunnel.borrow_mut().toward(toward).take(chunk, status);
        Some(())
    }
}
