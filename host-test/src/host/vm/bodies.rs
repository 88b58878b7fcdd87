//! Shows the module the bodies of requests and responses, a piece at a time.

use std::time::Duration;

use super::{CONTINUE, Vm};
use crate::host::Effect;
use crate::host::stream::Phase;
use crate::{Received, Response, Ticket};

/// The status with which a filter stops a body and has the host keep it, reading on while there is room.
const STOP_AND_WATERMARK: u32 = 2;

impl Vm {
    /// Takes the next piece of a request's body from the client.
    pub fn upload(&mut self, context: u32) -> Option<()> {
        let holds_headers = self.state().process.borrow().holds_headers;
        let stream = self.state().streams.get_mut(&context).filter(|stream| stream.is_held())?;
        let may_show = holds_headers || stream.phase == Phase::Forwarded;
        let upload = stream.upload.as_mut()?;
        if !upload.arrive() {
            return None;
        }
        let next_pause = upload.next_pause();
        if may_show {
            self.show_request_body(context);
        }
        let after = next_pause?;
        self.state().effects.push_back(Effect::Upload { context, after });
        Some(())
    }

    /// Takes the next piece of a response's body from the origin. Returns the response if that ends it.
    pub fn download(&mut self, context: u32) -> Option<(Ticket, Response)> {
        let stream = self.state().streams.get_mut(&context)?;
        let chunk = stream.request.origin_body.remove(0).bytes;
        let is_end = stream.request.origin_body.is_empty() && stream.field_counts().1 == 0;
        let arguments = (context, chunk.len() as u32, is_end.into());
        stream.chunk = Some(chunk);
        let status = self.on_response_body.call(&mut self.store, context, arguments);
        assert!(status.unwrap_or(CONTINUE) == CONTINUE, "the module delayed a response");
        let stream = self.state().streams.get_mut(&context)?;
        stream.response.chunks.extend(stream.chunk.take());
        self.go_on_responding(context)
    }

    /// Gives the origin what the module has let go. Returns whether that completes the request.
    pub(super) fn forward_body(&mut self, context: u32) -> Option<bool> {
        let stream = self.state().streams.get_mut(&context)?;
        let upload = stream.upload.as_mut()?;
        let headers = || Received { headers: stream.request.headers.clone(), body: Vec::new() };
        stream.response.received.get_or_insert_with(headers).body.extend(upload.take_held());
        let (is_complete, was_stalled) = (upload.is_shown(), upload.take_stall());
        self.show_request_body(context);
        if was_stalled {
            self.state().effects.push_back(Effect::Upload { context, after: Duration::ZERO });
        }
        Some(is_complete)
    }

    fn show_request_body(&mut self, context: u32) -> Option<()> {
        let stream = self.state().streams.get_mut(&context)?;
        let upload = stream.upload.as_mut()?;
        let chunk = upload.take_unshown()?;
        let arguments = (context, chunk.len() as u32, upload.is_shown().into());
        stream.chunk = Some(chunk);
        let status = self.on_request_body.call(&mut self.store, context, arguments);
        let stream = self.state().streams.get_mut(&context)?;
        stream.upload.as_mut()?.hold(stream.chunk.take()?);
        match status.unwrap_or(CONTINUE) {
            CONTINUE => self.state().effects.push_front(Effect::Forward { context }),
            STOP_AND_WATERMARK => {}
            status => panic!("the harness does not know what Envoy does on the status {status}"),
        }
        Some(())
    }
}
