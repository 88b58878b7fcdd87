use levee::request::body::llm::json::{MAX_NAME_BYTES, Scanner, Token};
use proptest::prelude::*;
use serde_json::Value;

use crate::support::*;

/// A token with its depth. The pieces of a string are joined.
type Seen = (usize, &'static str, Vec<u8>);

fn scan(chunks: &[&[u8]]) -> Vec<Seen> {
    let (mut scanner, mut seen, mut text) = (Scanner::default(), Vec::new(), Vec::new());
    for chunk in chunks {
        scanner.scan(chunk, |token, place| {
            let (kind, bytes) = match token {
                Token::OpenObject => ("object", vec![]),
                Token::OpenArray => ("array", vec![]),
                Token::Close => ("close", vec![]),
                Token::Comma => return,
                Token::Key { name, .. } => ("key", name.to_vec()),
                Token::Word(word) => ("word", word.to_vec()),
                Token::Text { piece, is_last } => {
                    text.extend(piece);
                    if !is_last {
                        return;
                    }
                    ("text", std::mem::take(&mut text))
                }
            };
            seen.push((place.depth, kind, bytes));
        });
    }
    seen
}

fn walk(value: &Value, depth: usize, seen: &mut Vec<Seen>) {
    match value {
        Value::Object(members) => {
            seen.push((depth, "object", vec![]));
            for (key, value) in members {
                seen.push((depth + 1, "key", key.bytes().take(MAX_NAME_BYTES).collect()));
                walk(value, depth + 1, seen);
            }
            seen.push((depth, "close", vec![]));
        }
        Value::Array(elements) => {
            seen.push((depth, "array", vec![]));
            elements.iter().for_each(|element| walk(element, depth + 1, seen));
            seen.push((depth, "close", vec![]));
        }
        Value::String(text) => seen.push((depth, "text", text.clone().into())),
        _ => seen.push((depth, "word", value.to_string().into())),
    }
}

/// As Python writes JSON.
fn in_ascii(json: &str) -> String {
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x80) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    json.encode_utf16().map(escape).collect()
}

proptest! {
    #![proptest_config(seeded(1_000))]

    #[test]
    fn the_scanner_reads_what_serde_json_reads(value in json_values("(?s).{0,40}"), sizes in chunk_sizes()) {
        for text in [format!("{value}\n"), in_ascii(&format!("{value:#}\n"))] {
            let mut expected = Vec::new();
            walk(&serde_json::from_str(&text).unwrap(), 0, &mut expected);
            prop_assert_eq!(&scan(&[text.as_bytes()]), &expected);
            prop_assert_eq!(&scan(&cut(text.as_bytes(), &sizes)), &expected);
        }
    }

    #[test]
    fn broken_json_gives_the_same_tokens_however_it_is_cut(
        bytes in damaged(json_values("[a-z]{0,70}").prop_map(|value| in_ascii(&value.to_string()).into())),
        sizes in chunk_sizes(),
    ) {
        prop_assert_eq!(scan(&[&bytes]), scan(&cut(&bytes, &sizes)));
    }
}

#[test]
fn keys_after_very_deep_nesting_are_still_read() {
    let json = format!(r#"{{"a":{}1{},"b":2}}"#, r#"{"x":["#.repeat(5_000), "]}".repeat(5_000));
    assert!(scan(&[json.as_bytes()]).contains(&(1, "key", b"b".to_vec())));
}
