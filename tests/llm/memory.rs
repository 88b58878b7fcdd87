//! Bodies of many megabytes are read in fixed memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use levee::request::body::llm::{
    Charge, RequestReader, RequestRewriter, ResponseReader, UsageChunk,
};

use crate::samples::*;
use crate::support::*;

thread_local! {
    static IN_USE: Cell<isize> = const { Cell::new(0) };
    static PEAK: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: Each call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        IN_USE.set(IN_USE.get() + layout.size() as isize);
        PEAK.set(PEAK.get().max(IN_USE.get()));
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        IN_USE.set(IN_USE.get() - layout.size() as isize);
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Passes the body to `push` in chunks, and checks that this never takes 512 KB.
#[track_caller]
fn push_in_fixed_memory(body: &[u8], mut push: impl FnMut(&[u8], &mut Vec<u8>)) {
    let before = IN_USE.get();
    PEAK.set(before);
    body.chunks(1_000).for_each(|chunk| push(chunk, &mut Vec::new()));
    assert!(PEAK.get() - before < 512 << 10, "{} bytes", PEAK.get() - before);
}

/// Members of several megabytes, each in another way.
fn long_members() -> [String; 5] {
    let long = "9".repeat(3 << 20);
    [
        format!(r#""model":"{long}""#),
        format!(r#""max_tokens":"{long}""#),
        format!(r#""a":{{"{long}":{long}}}"#),
        format!(r#""a":{}{}"#, "[".repeat(1 << 20), "]".repeat(1 << 20)),
        format!(r#""images":["{long}"]"#),
    ]
}

#[test]
fn a_long_request_is_estimated_and_rewritten_in_fixed_memory() {
    for member in long_members() {
        let body = format!(r#"{{"stream_options":{{}},{member},"stream":true}}"#);
        let (mut reader, mut rewriter) =
            (RequestReader::new(&Headers::post(CHAT)), RequestRewriter::default());
        push_in_fixed_memory(body.as_bytes(), |chunk, out| {
            reader.push(chunk);
            rewriter.push(chunk, out);
        });
        assert!(rewriter.has_added_usage());
    }
}

#[test]
fn a_long_response_is_charged_exactly_in_fixed_memory() {
    let long_events = long_members().map(|member| format!("data: {{{member}}}\n\n"));
    for start in long_events.into_iter().chain([chat_chunk("hi", NULL_USAGE).repeat(30_000)]) {
        let body = start + USAGE_CHUNK;
        let modes = [
            ("", UsageChunk::Drop, body.clone().into()),
            ("gzip", UsageChunk::Keep, gzip(body.as_bytes())),
        ];
        for (encoding, usage_chunk, body) in modes {
            let mut reader =
                ResponseReader::new(200, EVENTS.as_bytes(), encoding.as_bytes(), usage_chunk);
            push_in_fixed_memory(&body, |chunk, out| reader.push(chunk, out));
            assert_eq!(reader.charge(&reserved()), Charge::Reported(chat_usage()));
        }
    }
}
