//! One call to a language model on its way through the proxy: what it should cost, and then what it did.

use super::reservations::Reservations;
use crate::config::LlmCost;
use crate::prelude::*;
use crate::request::body::llm::{
    Api, Charge, Forward, Prices, RequestReader, RequestRewriter, ResponseReader, UsageChunk,
    readable_encodings,
};
use crate::request::{self, Stream};

/// The units that a call takes before its usage is known.
pub(crate) struct Reservation {
    pub units: u64,
    /// The part of them that only guesses at an output for which the client has named no maximum.
    pub guessed: u64,
}

pub(crate) struct LlmCall {
    request: RequestReader,
    content_length: Option<u64>,
    /// Present if the request may have to be made to ask for its usage.
    rewriter: Option<RequestRewriter>,
    rewritten_length: usize,
    response: Option<ResponseReader>,
    reservations: Reservations,
}

impl LlmCall {
    /// Changes the request's headers so that its usage can be read. They may be gone before its body comes.
    pub fn start(stream: &impl Stream, asks_for_usage: bool) -> LlmCall {
        let (request, content_length) = (RequestReader::new(stream), request::body_length(stream));
        let encodings: Vec<&[u8]> = stream.headers("accept-encoding").collect();
        // AWS's signature may cover that header.
        let is_signed = request.endpoint().api() == Api::Bedrock
            && stream.header("authorization").starts_with(b"AWS4-");
        if let Some(readable) = readable_encodings(&String::from_utf8_lossy(&encodings.join(&b',')))
            && !is_signed
        {
            stream.set_request_header("accept-encoding", &readable);
        }
        let rewrites = asks_for_usage
            && request.endpoint().takes_stream_options()
            && !stream.is_end()
            && content_length != Some(0);
        if rewrites && content_length.is_some() {
            stream.remove_request_header("content-length");
        }
        let rewriter = rewrites.then(RequestRewriter::default);
        LlmCall {
            request,
            content_length,
            rewriter,
            rewritten_length: 0,
            response: None,
            reservations: Reservations::default(),
        }
    }

    pub fn reservations(&mut self) -> &mut Reservations {
        &mut self.reservations
    }

    pub fn take_request_chunk(&mut self, stream: &impl Stream) {
        let chunk = stream.chunk();
        self.request.push(&chunk);
        let Some(rewriter) = &mut self.rewriter else { return };
        let mut rewritten = Vec::with_capacity(chunk.len());
        rewriter.push(&chunk, &mut rewritten);
        if stream.is_end() {
            rewriter.finish(&mut rewritten);
        }
        self.rewritten_length += rewritten.len();
        if rewritten != chunk {
            stream.replace_chunk(&rewritten);
        }
        // Some origins take no chunked request. So if the headers are still here, they get a length again.
        if stream.is_end() && self.content_length.is_some() {
            stream.set_request_header("content-length", &self.rewritten_length.to_string());
        }
    }

    pub fn reservation(&self, cost: &LlmCost, prices: &Prices) -> Reservation {
        let mut estimate = self.request.estimate(self.content_length, cost.default_output);
        let units = cost.measure.reserve(&estimate, prices);
        if estimate.output_is_default {
            estimate.output = 1;
        }
        Reservation {
            units,
            guessed: units.saturating_sub(cost.measure.reserve(&estimate, prices)),
        }
    }

    pub fn take_response_headers(&mut self, stream: &impl Stream) {
        let has_added_usage = self.rewriter.as_ref().is_some_and(RequestRewriter::has_added_usage);
        let header = |name| stream.response_header(name).unwrap_or_default();
        let mut reader = ResponseReader::new(
            stream.status().unwrap_or(200),
            &header("content-type"),
            &header("content-encoding"),
            if has_added_usage { UsageChunk::Drop } else { UsageChunk::Keep },
        );
        if reader.forward() == Forward::Edited {
            stream.take_header("content-encoding");
            stream.take_header("content-length");
        }
        if stream.is_end() {
            reader.finish(&mut Vec::new());
        }
        self.response = Some(reader);
    }

    pub fn take_response_chunk(&mut self, stream: &impl Stream) {
        let Some(reader) = &mut self.response else { return };
        let (chunk, mut edited) = (stream.chunk(), Vec::new());
        reader.push(&chunk, &mut edited);
        if stream.is_end() {
            reader.finish(&mut edited);
        }
        if reader.forward() == Forward::Edited && edited != chunk {
            stream.replace_chunk(&edited);
        }
    }

    /// What the call costs if its response ends here. `None` if it has had none, so that its reservation stands.
    pub fn final_cost(&self, cost: &LlmCost, prices: &Prices) -> Option<u64> {
        let estimate = self.request.estimate(self.content_length, cost.default_output);
        Some(cost.measure.settle(&self.response.as_ref()?.charge(&estimate), &estimate, prices))
    }

    /// Whether the charge rests on an estimate, because the origin has not reported its usage in full.
    pub fn is_estimated(&self) -> bool {
        let estimate = self.request.estimate(self.content_length, 0);
        self.response
            .as_ref()
            .is_none_or(|reader| matches!(reader.charge(&estimate), Charge::Estimated(_)))
    }
}
