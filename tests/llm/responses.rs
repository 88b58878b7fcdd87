use std::io::Write;

use flate2::write::{DeflateEncoder, ZlibEncoder};
use flate2::{Compression, GzBuilder};
use levee::request::body::llm::{
    Charge, Forward, ResponseReader, Usage, UsageChunk, readable_encodings,
};
use proptest::prelude::*;
use serde_json::json;

use crate::samples::{self, *};
use crate::support::*;

fn charge(content_type: &str, body: impl AsRef<[u8]>) -> Charge {
    read_all(reader(content_type, ""), &[body.as_ref()]).0
}

fn charge_if_client_leaves(body: impl AsRef<[u8]>) -> Charge {
    let mut reader = reader(EVENTS, "");
    reader.push(body.as_ref(), &mut Vec::new());
    reader.charge(&reserved())
}

#[track_caller]
fn estimated(charge: Charge) -> Usage {
    let Charge::Estimated(usage) = charge else { panic!("{charge:?} is no estimate") };
    usage
}

/// The body in each form that a `Content-Encoding` can stand for.
fn encodings(body: &[u8]) -> Vec<(&'static str, Vec<u8>)> {
    let level = Compression::default();
    let (mut zlib, mut bare) =
        (ZlibEncoder::new(vec![], level), DeflateEncoder::new(vec![], level));
    let mut named =
        GzBuilder::new().extra([0; 300]).filename("a").comment("b").write(vec![], level);
    for encoder in [&mut zlib as &mut dyn Write, &mut bare, &mut named] {
        encoder.write_all(body).unwrap();
    }
    let (first, second) = body.split_at(body.len() / 2);
    vec![
        ("", body.to_vec()),
        ("GZIP", gzip(body)),
        ("gzip", named.finish().unwrap()),
        ("gzip", [gzip(first), gzip(second)].concat()),
        ("deflate", zlib.finish().unwrap()),
        ("deflate", bare.finish().unwrap()),
    ]
}

#[test]
fn every_api_is_charged_exactly_in_every_encoding_whatever_its_model_writes() {
    for sample in samples::all() {
        for (encoding, body) in encodings(&sample.body) {
            for size in [1, usize::MAX] {
                let reader = reader(sample.content_type, encoding);
                assert_eq!(reader.forward(), Forward::Original);
                let expected = (Charge::Reported(sample.usage.clone()), vec![]);
                assert_eq!(
                    read_all(reader, &cut(&body, &[size])),
                    expected,
                    "{} {encoding}",
                    sample.name
                );
            }
        }
    }
}

#[test]
fn events_may_end_their_lines_in_any_way() {
    for sample in samples::all().into_iter().filter(|sample| sample.content_type == EVENTS) {
        for ending in ["\r\n", "\r"] {
            let body = String::from_utf8(sample.body.clone()).unwrap().replace('\n', ending);
            let (charge, _) = read_all(reader(EVENTS, ""), &cut(body.as_bytes(), &[1]));
            assert_eq!(charge, Charge::Reported(sample.usage.clone()), "{}", sample.name);
        }
    }
}

#[test]
fn an_event_may_span_lines_and_follow_a_broken_one() {
    let body = "data: {\"choices\":[{\"x\":\"broken\n\n: {\"usage\":{\"prompt_tokens\":9}}\n\
        data:{\"usage\":\nid: 4\ndata: {\"prompt_tokens\":1,\"completion_tokens\":2}}";
    assert_eq!(charge(EVENTS, body), Charge::Reported(usage(1, 2)));
}

#[test]
fn usage_in_a_tool_call_or_in_metadata_is_no_report() {
    let counts = json!({"usage": {"input_tokens": 1, "output_tokens": 1}});
    for body in [
        json!({"metadata": counts}),
        json!({"response": {"metadata": counts}}),
        json!({"content": [{"input": counts}]}),
        json!({"message": {"tool_calls": [{"function": {"arguments": counts}}]}}),
        json!({"content": [{"text": counts.to_string()}]}),
    ] {
        assert_eq!(estimated(charge(JSON, body.to_string())).input, reserved().input, "{body}");
    }
}

#[test]
fn a_client_that_leaves_pays_for_what_was_generated_so_far() {
    for word in ["a", " the", " international", "猫"] {
        let usage = estimated(charge_if_client_leaves(chat_chunk(word, NULL_USAGE).repeat(200)));
        assert!((200..=1_000).contains(&usage.output), "{word}: {usage:?}");
        assert_eq!((usage.input, usage.model.as_deref()), (reserved().input, Some("gpt-x")));
    }
}

#[test]
fn a_client_that_leaves_pays_for_the_input_that_was_reported() {
    for (body, input) in
        [(events(&anthropic_events()[..3]), 240), (events(&gemini_chunks()[..1]), 101)]
    {
        let usage = estimated(charge_if_client_leaves(body));
        assert_eq!(usage.input, input);
        assert!((25..60).contains(&usage.output), "{usage:?}");
    }
}

#[test]
fn a_client_that_leaves_after_the_usage_pays_exactly() {
    let body = chat_chunk("hi", NULL_USAGE) + USAGE_CHUNK;
    assert_eq!(charge_if_client_leaves(body), Charge::Reported(chat_usage()));
    assert!(matches!(charge_if_client_leaves(events(&gemini_chunks())), Charge::Reported(_)));
}

#[test]
fn counts_that_are_early_cut_short_or_all_zero_are_not_final() {
    estimated(charge(EVENTS, events(&anthropic_events()[..3])));
    estimated(charge(EVENTS, &USAGE_CHUNK[..USAGE_CHUNK.find("5,").unwrap()]));
    let zeros = chat_chunk("hi", r#","usage":{"prompt_tokens":0,"completion_tokens":0}"#);
    assert_eq!(estimated(charge(EVENTS, zeros.repeat(50))).output, 50);

    let running = chat_chunk("hi", r#","usage":{"prompt_tokens":3,"completion_tokens":900}"#);
    assert_eq!(estimated(charge_if_client_leaves(&running)).output, 900);
    assert_eq!(estimated(charge(EVENTS, running + &chat_chunk("hi", ""))).output, 901);
}

#[test]
fn text_that_a_stream_repeats_is_estimated_once() {
    let body = events(&[
        json!({"type": "response.output_text.delta", "delta": "hi"}),
        json!({"type": "response.output_text.done", "text": "hi"}),
        json!({"type": "response.content_part.done", "part": {"text": "hi"}}),
        json!({"type": "response.output_item.done", "item": {"content": [{"text": "hi"}]}}),
        json!({"type": "response.failed", "response": {"output": [{"content": [{"text": "hi"}]}], "usage": null}}),
    ]);
    assert_eq!(estimated(charge(EVENTS, body)).output, 1);
}

#[test]
fn a_response_that_shows_nothing_of_its_cost_keeps_its_reservation() {
    let kept = Charge::Estimated(usage(reserved().input, reserved().output));
    let background = [json!({"response": {"background": true}}), json!({"delta": "hi"})];
    assert_eq!(charge_if_client_leaves(""), kept);
    assert_eq!(charge_if_client_leaves(events(&background)), kept);
    assert_eq!(charge(JSON, r#"{"status":"queued","usage":null}"#), kept);
    assert_eq!(charge("audio/mpeg", USAGE_CHUNK), kept);
    for encoding in ["br", "gzip", "gzip, gzip"] {
        assert_eq!(read_all(reader(EVENTS, encoding), &[USAGE_CHUNK.as_bytes()]).0, kept);
    }
}

#[test]
fn ollama_without_a_prompt_count_is_charged_the_estimated_input() {
    let body = r#"{"response":"hello","done":true,"eval_count":290}"#;
    assert_eq!(charge(JSON, body), Charge::Estimated(usage(reserved().input, 290)));
}

#[test]
fn loading_a_model_in_ollama_costs_nothing() {
    for (reason, is_free) in
        [("load", true), ("unload", true), ("unloaded", false), ("stop", false)]
    {
        let body = format!(r#"{{"response":"","done":true,"done_reason":"{reason}"}}"#);
        let (charge, _) = read_all(reader(JSON, ""), &cut(body.as_bytes(), &[2]));
        assert_eq!(charge == Charge::Nothing, is_free, "{reason}");
    }
}

#[test]
fn reasoning_that_only_the_total_includes_is_output() {
    let body = r#"{"usage":{"prompt_tokens":10,"completion_tokens":5,"total_tokens":115}}"#;
    assert_eq!(charge(JSON, body), Charge::Reported(usage(10, 105)));
}

#[test]
fn an_error_costs_nothing_unless_it_reports_usage() {
    let read = |status, body: &str| {
        read_all(ResponseReader::new(status, b"", b"", UsageChunk::Keep), &[body.as_bytes()]).0
    };
    for status in [307, 400, 429, 503] {
        assert_eq!(read(status, r#"{"error":{"message":"no"}}"#), Charge::Nothing);
        assert_eq!(read(status, "<html>"), Charge::Nothing);
        assert_eq!(read(status, USAGE_CHUNK), Charge::Reported(chat_usage()));
    }
}

#[test]
fn a_stored_response_is_not_charged_again() {
    let get = Headers(vec![(":method", "GET"), (":path", "/v1/responses/resp_1?stream=true")]);
    let estimate = get.estimate("");
    assert_eq!((estimate.input, estimate.output), (0, 0));
    let mut reader = reader(EVENTS, "");
    reader.push(USAGE_CHUNK.as_bytes(), &mut Vec::new());
    assert_eq!(reader.charge(&estimate), Charge::Nothing);
    assert_eq!(reader.charge(&get.estimate("{}")), Charge::Reported(chat_usage()));
}

#[test]
fn a_chunk_that_inflates_too_far_is_given_up() {
    let text = "x".repeat(17 << 20);
    let body = gzip(format!(r#"{{"a":"{text}","usage":{{"prompt_tokens":1}}}}"#).as_bytes());
    let (at_once, _) = read_all(reader(JSON, "gzip"), &[&body]);
    assert_eq!(estimated(at_once).output, reserved().output);
    assert_eq!(
        read_all(reader(JSON, "gzip"), &cut(&body, &[4_096])).0,
        Charge::Reported(usage(1, 0))
    );
}

#[test]
fn the_origin_is_offered_only_encodings_that_can_be_read() {
    assert_eq!(readable_encodings("gzip, deflate"), None);
    assert_eq!(readable_encodings("br,GZip;q=0.5, zstd, deflate").unwrap(), "GZip;q=0.5, deflate");
    assert_eq!(readable_encodings("br, *").unwrap(), "identity");
}

proptest! {
    #![proptest_config(seeded(1_500))]

    #[test]
    fn no_charge_or_forwarded_byte_depends_on_the_cuts(
        body in damaged(prop::sample::select(samples::all()).prop_map(|sample| sample.body)),
        length in any::<prop::sample::Index>(),
        usage_chunk in prop::sample::select(&[UsageChunk::Keep, UsageChunk::Drop][..]),
        sizes in chunk_sizes(),
    ) {
        for (encoding, body) in [("", body.clone()), ("gzip", gzip(&body))] {
            for body in [&body, &body[..length.index(body.len())]] {
                let new = || ResponseReader::new(200, EVENTS.as_bytes(), encoding.as_bytes(), usage_chunk);
                prop_assert_eq!(read_all(new(), &[body]), read_all(new(), &cut(body, &sizes)));
            }
        }
    }

    #[test]
    fn corrupt_gzip_gives_one_charge_however_it_is_cut(
        body in damaged(prop::sample::select(samples::all()).prop_map(|sample| gzip(&sample.body))),
        sizes in chunk_sizes(),
    ) {
        let new = || reader(JSON, "gzip");
        prop_assert_eq!(read_all(new(), &[&body]), read_all(new(), &cut(&body, &sizes)));
    }
}
