use levee::request::body::llm::RequestRewriter;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::*;

fn rewrite(chunks: &[&[u8]]) -> (Vec<u8>, bool) {
    let (mut rewriter, mut out) = (RequestRewriter::default(), Vec::new());
    for chunk in chunks {
        rewriter.push(chunk, &mut out);
    }
    rewriter.finish(&mut out);
    (out, rewriter.has_added_usage())
}

fn rewritten(body: &str) -> (String, bool) {
    let (out, has_added) = rewrite(&[body.as_bytes()]);
    assert!((out.clone(), has_added) == rewrite(&cut(body.as_bytes(), &[1])));
    (String::from_utf8(out).unwrap(), has_added)
}

#[test]
fn a_streamed_request_is_made_to_ask_for_usage() {
    let asking = r#"{"stream":true,"stream_options":{"include_usage":true}}"#;
    for body in [
        r#"{"stream":true}"#,
        r#"{"stream":true,"stream_options":null}"#,
        r#"{"stream_options":{ },"stream":true}"#,
        r#"{"stream_options":{"include_usage":false},"stream":true}"#,
        r#"{"stream":true,"stream\u005foptions":{"include_usage":true,"include\u005fusage":false}}"#,
        r#"{"stream_options":{"include_usage":true},"stream":true,"stream_options":{}}"#,
    ] {
        assert_eq!(rewritten(body), (asking.into(), true), "{body}");
    }
}

#[test]
fn other_options_and_members_are_kept_as_they_were_written() {
    let body = r#" {"a": 1.50, "stream_options": {"b": [1, {}], "include_usage": null, "c": "}"}, "stream": true } "#;
    let wanted = r#" {"a": 1.50, "stream": true ,"stream_options":{"b": [1, {}], "c": "}","include_usage":true}} "#;
    assert_eq!(rewritten(body), (wanted.into(), true));
}

#[test]
fn any_other_request_passes_byte_for_byte() {
    for body in [
        "",
        "{}",
        "[{\"stream\":true}]",
        "--boundary {\"stream\":true}",
        r#"{"stream_options": {"include_usage": true}, "stream": true}"#,
        r#"{ "stream_options" : null , "stream" : false }"#,
        r#"{"stream_options": {}, "model": "m"}"#,
        r#"{"stream":true,"stream":false}"#,
        r#"{"stream":true,"stream_options":"refuse me"}"#,
        r#"{"messages":[{"stream":true,"content":"\"stream\":true"}]}"#,
        r#"{"stream":true,"stream_options":{},"messages":["#,
        r#"{"stream":true,}"#,
    ] {
        assert_eq!(rewritten(body), (body.into(), false));
    }
}

#[test]
fn a_long_request_has_only_its_options_moved() {
    let long = format!(r#""prompt":"{}""#, "x".repeat(70_000));
    let asking = r#""stream_options":{"include_usage":true}"#;
    assert_eq!(
        rewritten(&format!(r#"{{"stream_options":null,{long},"stream":true}}"#)),
        (format!(r#"{{{long},"stream":true,{asking}}}"#), true)
    );
    assert_eq!(
        rewritten(&format!(r#"{{"stream_options":null,{long}}}"#)),
        (format!(r#"{{{long},"stream_options":null}}"#), false)
    );
    for body in [
        format!(r#"{{"stream":false,"stream_options":null,{long}}}"#),
        format!(r#"{{{asking},{long},"stream":true}}"#),
        format!(r#"{{"stream":true,"stream_options":{{{long}}}}}"#),
    ] {
        assert_eq!(rewritten(&body), (body, false));
    }
}

/// A request whose keys come in any order, and may repeat.
fn requests() -> impl Strategy<Value = String> {
    let keys = "stream|stream_options|include_usage|a";
    let member = prop_oneof![
        any::<bool>().prop_map(|value| ("stream".to_owned(), json!(value))),
        any::<bool>().prop_map(|value| (
            "stream_options".to_owned(),
            json!({"include_usage": value, "z": 1})
        )),
        ("stream_options|a|b", json_values(keys)),
    ];
    prop::collection::vec(member, 0..5).prop_map(|members| {
        let members: Vec<_> =
            members.iter().map(|(key, value)| format!(" {key:?}: {value:#}")).collect();
        format!("{{{}}}", members.join(","))
    })
}

proptest! {
    #![proptest_config(seeded(2_000))]

    #[test]
    fn a_request_changes_in_nothing_but_that_option(body in requests(), sizes in chunk_sizes()) {
        let (out, has_added) = rewrite(&cut(body.as_bytes(), &sizes));
        let mut expected: Value = serde_json::from_str(&body).unwrap();
        let options = &expected["stream_options"];
        if expected["stream"] == true && (options.is_object() || options.is_null()) {
            prop_assert_eq!(has_added, options["include_usage"] != true);
            expected["stream_options"]["include_usage"] = true.into();
            prop_assert_eq!(serde_json::from_slice::<Value>(&out).unwrap(), expected);
        } else {
            prop_assert_eq!((out, has_added), (body.into_bytes(), false));
        }
    }

    #[test]
    fn broken_requests_come_out_the_same_however_they_are_cut(
        body in damaged(requests().prop_map(Vec::from)),
        sizes in chunk_sizes(),
    ) {
        prop_assert_eq!(rewrite(&[&body]), rewrite(&cut(&body, &sizes)));
    }
}
