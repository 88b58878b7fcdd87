//! `cost.items`.

use levee::request::body::Unreadable::*;

use crate::sent::*;

#[test]
fn each_element_of_the_body_counts() {
    let batch = r#"[1, [2, 3], {"a": [4]}, "5,6", null]"#;
    for sent in [json(batch), form(batch), typed("text/plain", format!("\u{feff} {batch}"))] {
        assert_eq!(sent.items(None), Ok(5), "{sent:?}");
    }
    assert_eq!(json("[]").items(None), Ok(0));
}

#[test]
fn a_batch_under_the_name_that_rails_gives_the_body_counts() {
    assert_eq!(json(r#"{"_json": [1, 2, 3]}"#).items(None), Ok(3));
}

#[test]
fn each_element_of_the_named_field_counts() {
    let requests = [
        json(r#"{"ids": [0], "Data": {"ids": [1, 2, 3]}}"#),
        form("data[ids]=%5B1,2,3%5D"),
        multipart(&[("name=data.ids", "[1, 2, 3]")]),
        json(r#"{"data": {"ids": [1]}}"#).query("data.ids=[1,2,3]"),
    ];
    for sent in requests {
        assert_eq!(sent.items(Some("data.ids")), Ok(3), "{sent:?}");
    }
}

#[test]
fn anything_else_counts_as_one() {
    for sent in [url(""), json("7"), json(r#"{"a": [1, 2]}"#), typed("text/plain", "[INFO] a, b")] {
        assert_eq!(sent.items(None), Ok(1), "{sent:?}");
    }
    for body in ["[1, 2]", "{}", r#"{"ids": {"a": 1, "b": 2}}"#, r#"{"ids": "[1, 2]"}"#] {
        assert_eq!(json(body).items(Some("ids")), Ok(1), "{body}");
    }
}

#[test]
fn a_batch_that_cannot_be_counted_is_refused() {
    assert_eq!(json(r#"{"ids": [1], "IDS": [1, 2]}"#).items(Some("ids")), Err(Repeated));
    assert_eq!(form("ids[]=1&ids[]=2").items(Some("ids")), Err(Repeated));
    assert_eq!(json(r#"{"ids": [1, 2}"#).items(Some("ids")), Err(MalformedJson));
    assert_eq!(typed("text/plain", "[1, 2] x").items(None), Err(MalformedJson));
    assert_eq!(typed("text/plain", "[NaN, 2]").items(None), Err(MalformedJson));
    assert_eq!(json("[1, 2]").encoding("gzip").items(None), Err(Compressed));
}
