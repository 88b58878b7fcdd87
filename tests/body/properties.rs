//! What holds for any fields, batches and queries.

use levee::request::body::{GraphQlCost, GraphQlRefusal, Unreadable};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;

use crate::sent::*;

#[derive(Clone, Debug)]
struct Field {
    name: &'static str,
    first: Option<u64>,
    below: Vec<Field>,
}

fn selections() -> impl Strategy<Value = Vec<Field>> {
    let field = |below: BoxedStrategy<Vec<Field>>| {
        let names = select(&["a", "b", "edges", "node", "nodes", "pageInfo"][..]);
        (names, proptest::option::of(0..20_u64), below).prop_map(|(name, first, below)| Field {
            name,
            first,
            below,
        })
    };
    let leaf = field(Just(Vec::new()).boxed());
    vec(leaf.prop_recursive(4, 30, 3, move |inner| field(vec(inner, 1..4).boxed())), 1..4)
}

/// The rules as the manual states them, from the top down.
fn cost_by_the_rules(fields: &[Field], ancestors: u64, is_top: bool) -> u64 {
    let cost = |field: &Field| {
        let selects_list = field.below.iter().any(|one| ["edges", "nodes"].contains(&one.name));
        let page = match field.first {
            Some(0) => 100,
            Some(first) => first,
            None if selects_list => 100,
            None => 1,
        };
        let is_free = !["a", "b"].contains(&field.name) && !is_top && field.first.is_none();
        let weight = u64::from(!field.below.is_empty() && !is_free);
        weight * page * ancestors + cost_by_the_rules(&field.below, page * ancestors, false)
    };
    fields.iter().map(cost).sum()
}

/// Writes each field plainly, with an alias, in an inline fragment or in a named one.
fn written(
    fields: &[Field],
    styles: &mut dyn Iterator<Item = u8>,
    rest: &mut Vec<String>,
) -> String {
    let mut text = String::from("{");
    for field in fields {
        let mut one = field.name.to_owned();
        one.extend(field.first.map(|first| format!("(first: {first})")));
        if !field.below.is_empty() {
            one += &written(&field.below, styles, rest);
        }
        text += &match styles.next() {
            Some(0) => format!(" nodes: {one}"),
            Some(1) => format!(" ... on T {{ {one} }}"),
            Some(2) => {
                rest.push(format!(" fragment F{} on T {{ {one} }}", rest.len() + 1));
                format!(" ...F{}", rest.len())
            }
            _ => format!(" {one}"),
        };
    }
    text + "}"
}

fn pieces(alphabet: &'static [&'static str]) -> impl Strategy<Value = String> {
    vec(select(alphabet), 0..24).prop_map(|pieces| pieces.concat())
}

#[rustfmt::skip]
const BODY_PIECES: &[&str] = &[
    "{", "}", "[", "]", "\"", "\"user\":", "user", "=", "&", ";", ",", "1", "%", "\\", "é", "\0", ".",
    "\r\n", "--XyZ", "--", "--XyZ\r\nContent-Disposition: form-data; name=", "\r\n\r\n", "\r\n--XyZ--",
];

#[rustfmt::skip]
const QUERY_PIECES: &[&str] = &[
    "\"", "\"\"\"", "\\", "\\u", "D83D", "\\uDE00", "{", "}", "(", ")", "a", ":", "$", "...", ".", "#",
    "\n", " ", "é", "😀", "-", "0", "1e", "@", "fragment a on a",
];

proptest! {
    #![proptest_config(Config {
        cases: 2_000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn any_text_comes_back_from_every_format(
        value in vec(any::<char>().prop_filter("NUL", |letter| *letter != '\0'), 0..20),
        other in any::<String>(),
    ) {
        let value = String::from_iter(value);
        let pairs = format!("other={}&user[name]={}", encoded(&other), encoded(&value));
        let requests = [
            json(json!({ "other": other, "user": { "name": value } }).to_string()),
            form(&pairs),
            url(&pairs),
            multipart(&[("name=\"other\"", &other), ("name=\"user[name]\"", &value)]),
        ];
        all_give("user.name", Ok(Some(&value)), &requests);
    }

    #[test]
    fn a_value_in_the_query_is_never_overruled_by_the_body(
        content_type in select(&[JSON, FORM, MULTIPART, "text/plain"][..]),
        body in pieces(BODY_PIECES),
    ) {
        if let Ok(value) = typed(content_type, body).query("user=bob").field("user") {
            prop_assert_eq!(value.as_deref(), Some("bob"));
        }
    }

    #[test]
    fn a_batch_counts_its_length(elements in vec(vec(pieces(BODY_PIECES), 0..2), 0..8)) {
        let length = Ok(elements.len() as u64);
        prop_assert_eq!(json(json!(elements).to_string()).items(None), length);
        prop_assert_eq!(json(json!({ "ids": elements }).to_string()).items(Some("ids")), length);
    }

    #[test]
    fn aliases_and_fragments_leave_the_cost_as_the_rules_give_it(
        fields in selections(),
        styles in vec(0..5_u8, 0..40),
    ) {
        let mut fragments = Vec::new();
        let text = written(&fields, &mut styles.into_iter(), &mut fragments) + &fragments.concat();
        let (sent, cost) = (typed("application/graphql", text), cost_by_the_rules(&fields, 1, true));
        prop_assert_eq!(sent.price(), Ok(cost.max(1)));
        let explained = sent.read(|content| GraphQlCost::default().explain(content)).unwrap();
        prop_assert_eq!(explained[0].fields.iter().map(|field| field.cost).sum::<u64>(), cost);
    }

    #[test]
    fn any_text_in_a_query_is_priced_or_refused_as_a_query(
        start in select(&["{ a(b: ", "{ a(b: \"", "{ a "][..]),
        text in pieces(QUERY_PIECES),
        end in select(&["", "\") }", " }"][..]),
    ) {
        match typed("application/graphql", [start, &text, end].concat()).price() {
            Ok(cost) => prop_assert!(cost >= 1),
            Err(refusal) => {
                let causes = [Unreadable::MalformedQuery, Unreadable::UnknownFragment];
                prop_assert!(causes.map(GraphQlRefusal::from).contains(&refusal));
            }
        }
    }
}
