//! A client that did not ask for usage gets the stream that it would have had.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use levee::request::body::llm::{Charge, Forward, ResponseReader, UsageChunk};

use crate::samples::*;
use crate::support::*;

fn dropping(encoding: &str) -> ResponseReader {
    ResponseReader::new(200, EVENTS.as_bytes(), encoding.as_bytes(), UsageChunk::Drop)
}

fn forwarded(body: &str) -> String {
    let (_, whole) = read_all(dropping(""), &[body.as_bytes()]);
    assert_eq!(whole, read_all(dropping(""), &cut(body.as_bytes(), &[1])).1);
    String::from_utf8(whole).unwrap()
}

#[test]
fn the_usage_chunk_and_the_null_usages_are_taken_out_and_the_charge_is_exact() {
    for ending in ["\n", "\r\n", "\r"] {
        let sent =
            (chat_chunk(TEXT, NULL_USAGE).repeat(3) + USAGE_CHUNK + DONE).replace('\n', ending);
        let wanted = (chat_chunk(TEXT, "").repeat(3) + DONE).replace('\n', ending);
        assert_eq!(forwarded(&sent), wanted);
        let inflated = read_all(dropping("gzip"), &[&gzip(sent.as_bytes())]);
        assert_eq!(inflated, (Charge::Reported(chat_usage()), wanted.into()));
    }
}

#[test]
fn a_null_usage_is_taken_out_wherever_it_stands() {
    for (sent, wanted) in [
        (r#"{"usage":null,"choices":[]}"#, r#"{"choices":[]}"#),
        (r#"{"choices": [], "usage": null}"#, r#"{"choices": []}"#),
        (r#"{"a":1, "usage" : null , "b":2}"#, r#"{"a":1 , "b":2}"#),
        (r#"{"usage":null}"#, "{}"),
    ] {
        assert_eq!(
            forwarded(&format!("id: 1\ndata: {sent}\n\n")),
            format!("id: 1\ndata: {wanted}\n\n")
        );
    }
}

#[test]
fn an_event_with_anything_for_the_client_is_kept() {
    let counts = r#","usage":{"prompt_tokens":120,"completion_tokens":45}"#;
    for event in [
        chat_chunk("last", counts),
        format!("data: {{\"choices\":[],\"error\":{{}}{counts}}}\n\n"),
        "data: {\"choices\":[],\"prompt_filter_results\":[{\"usage\":null}]}\n\n".into(),
        "data: {\"a\":1,\nevent: x\ndata: \"usage\":null}\n\n".into(),
        chat_chunk(&"long ".repeat(14_000), NULL_USAGE),
        "data: {\"unfinished".into(),
    ] {
        assert_eq!(forwarded(&event), event);
    }
    let (charge, _) = read_all(dropping(""), &[chat_chunk("last", counts).as_bytes()]);
    assert_eq!(charge, Charge::Reported(chat_usage()));
}

#[test]
fn each_event_is_forwarded_as_soon_as_it_is_complete() {
    let (mut plain, mut inflating) = (dropping(""), dropping("gzip"));
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    for (sent, wanted) in [
        (": waiting\n".into(), ": waiting\n".into()),
        (chat_chunk("a", NULL_USAGE), chat_chunk("a", "")),
        (chat_chunk("b", NULL_USAGE).replace('\n', "\r"), chat_chunk("b", "").replace('\n', "\r")),
        (USAGE_CHUNK.into(), String::new()),
        (DONE.into(), DONE.into()),
    ] {
        encoder.write_all(sent.as_bytes()).and_then(|()| encoder.flush()).unwrap();
        let compressed = std::mem::take(encoder.get_mut());
        for (reader, chunk) in [(&mut plain, sent.as_bytes()), (&mut inflating, &compressed)] {
            let mut out = Vec::new();
            reader.push(chunk, &mut out);
            assert_eq!(String::from_utf8(out).unwrap(), wanted);
        }
    }
}

#[test]
fn a_stream_that_turns_unreadable_ends_with_an_error_and_no_half_event() {
    let whole = chat_chunk(TEXT, "");
    let start = gzip(format!("{whole}data: {{\"cho").as_bytes());
    let (charge, out) = read_all(dropping("gzip"), &[&start, b"not gzip", b"nor this"]);
    let out = String::from_utf8(out).unwrap();
    let event = out.strip_prefix(&whole).unwrap().trim_start().strip_prefix("data: ").unwrap();
    let error: serde_json::Value = serde_json::from_str(event).unwrap();
    assert_eq!(error["error"]["code"], "stream_unreadable");
    assert!(event.ends_with("\n\n"));
    assert!(matches!(charge, Charge::Estimated(usage) if usage.output == reserved().output));
}

#[test]
fn only_a_successful_readable_event_stream_is_edited() {
    assert_eq!(dropping("gzip").forward(), Forward::Edited);
    for (status, content_type, encoding) in
        [(200, JSON, ""), (500, EVENTS, ""), (200, EVENTS, "br")]
    {
        let reader = ResponseReader::new(
            status,
            content_type.as_bytes(),
            encoding.as_bytes(),
            UsageChunk::Drop,
        );
        assert_eq!(reader.forward(), Forward::Original);
        assert_eq!(read_all(reader, &[DONE.as_bytes()]).1, b"");
    }
}
