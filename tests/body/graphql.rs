//! `cost.graphql`.

use levee::request::body::Unreadable::{self, *};
use levee::request::body::{GraphQlCost, GraphQlRefusal};
use serde_json::{Value, json};

use crate::sent::*;

const REPOS: &str =
    "{ viewer { repos(first: 50) { nodes { issues(first: 10) { nodes { title } } } } } }";
const PAGED: &str = "query Paged($n: Int = 30) { a(first: $n) { id } }";
const TWO: &str = "query Small { a { id } } query Large { a(first: 70) { id } }";

fn posted(request: Value) -> Sent {
    json(request.to_string())
}

fn query(text: &str) -> Sent {
    posted(json!({ "query": text }))
}

#[track_caller]
fn assert_costs(cases: &[(&str, u64)]) {
    for (text, cost) in cases {
        assert_eq!(query(text).price(), Ok(*cost), "{text}");
    }
}

#[track_caller]
fn assert_refused(sent: Sent, cause: Unreadable) {
    assert_eq!(sent.price(), Err(cause.into()), "{:.300}", format!("{sent:?}"));
}

/// Fragments that each spread the next one as `spread` says, down to a field that costs 1.
fn chain(length: usize, spread: &str) -> Vec<String> {
    let link = |at: usize| {
        format!("fragment F{at} on T {{ {} }}", spread.replace('@', &format!("...F{}", at + 1)))
    };
    (0..length).map(link).chain([format!("fragment F{length} on T {{ a {{ id }} }}")]).collect()
}

#[test]
fn a_query_has_one_cost_however_it_is_sent() {
    let request = json!({ "query": REPOS, "variables": null, "operationName": null }).to_string();
    let in_form = format!("query={}&variables=&operationName=", encoded(REPOS));
    let file = ("name=\"0\"; filename=\"a.txt\"", "text");
    let requests = [
        json(&request),
        form(&request),
        typed("text/plain", &request),
        typed("application/graphql", &request),
        typed("application/graphql; charset=utf-8", REPOS),
        typed("text/plain", REPOS),
        form(&in_form),
        url(&in_form),
        json(&request).query(&in_form),
        form(format!("operations={}", encoded(&request))),
        multipart(&[("name=\"operations\"", &request), ("name=\"map\"", "{}"), file]),
        multipart(&[("name=\"query\"", REPOS)]),
        posted(json!({ "Query": REPOS, "variables": [] })),
        posted(json!({ "query": REPOS, "extensions": { "persistedQuery": { "version": 1 } } })),
    ];
    for sent in requests {
        assert_eq!(sent.price(), Ok(551), "{sent:?}");
    }
}

#[test]
fn the_page_size_is_the_largest_argument_or_the_default() {
    assert_costs(&[
        ("{ a(first: 5, last: 7, limit: 6) { id } }", 7),
        ("{ a(first: 5, last: null, limit: $unset) { id } }", 5),
        ("{ a(first: 0) { id } }", 100),
        ("{ a(first: -1) { id } }", 100),
        ("{ a(first: $unset) { id } }", 100),
        ("{ a(first: 5, limit: ALL) { id } }", 100),
        ("{ a(limit: 2e3) { id } }", 2_000),
        ("{ a(limit: \"2000\") { id } }", 2_000),
        ("{ a { edges { node { b { id } } } } }", 200),
        ("{ a { ... on T { ...F } } } fragment F on T { list: nodes { id } }", 100),
        ("{ a { nodes: b } }", 1),
        ("{ a(where: {first: 9}, s: \"first: 9\") @x(first: 9) { id } }", 1),
    ]);
}

#[test]
fn default_weights_follow_a_fields_place() {
    assert_costs(&[
        ("{ a b }", 1),
        ("{ x: a { id } y: a { id } }", 2),
        ("mutation { a b { c { id } } }", 21),
        ("mutation { ...M ... { b } } fragment M on Mutation { a }", 20),
        ("mutation { ...M a { ...M } } fragment M on T { b { id } }", 21),
        ("subscription { a { b { id } } }", 2),
        ("{ node(id: 1) { id } nodes(ids: [1]) { id } }", 2),
        ("{ a(first: 2) { pageInfo { b } edges { node { id } } } }", 2),
        ("{ a(first: 2) { nodes(first: 3) { id } } }", 8),
        ("{ a @skip(if: true) { id } b { id } }", 2),
    ]);
}

#[test]
fn weights_go_by_name_and_never_by_alias() {
    let weights = [("search".into(), 40), ("free".into(), 0)].into();
    let rules = GraphQlCost { weights, default_page: 3, ..GraphQlCost::default() };
    assert_eq!(query("{ free: search(first: 2) }").price_by(&rules), Ok(80));
    assert_eq!(query("{ search: a { nodes { id } } free { id } }").price_by(&rules), Ok(3));
}

#[test]
fn a_variable_comes_from_the_request_or_its_default() {
    let cases = [
        (json!({ "n": 4 }), 4),
        (json!({ "n": 4000.0 }), 4_000),
        (json!({ "n": "4000" }), 4_000),
        (json!("{\"n\": 4}"), 4),
        (json!({ "N": 4 }), 30),
        (json!({ "n": null }), 100),
        (json!({ "n": [4] }), 100),
    ];
    for (variables, cost) in cases {
        let sent = posted(json!({ "query": PAGED, "variables": variables }));
        assert_eq!(sent.price(), Ok(cost), "{variables}");
    }
    let repeated = encoded(r#"{"n": 2, "n": 900, "n": 3}"#);
    assert_eq!(url(&format!("query={}&variables={repeated}", encoded(PAGED))).price(), Ok(900));
}

#[test]
fn variables_that_an_origin_may_miss_only_raise_the_cost() {
    assert_eq!(query(PAGED).query(r#"variables={"n":1}"#).price(), Ok(30));
    assert_eq!(query(PAGED).query(r#"variables={"n":500}"#).price(), Ok(500));
    assert_eq!(posted(json!({ "query": PAGED, "Variables": { "n": 1 } })).price(), Ok(30));
    let late = format!(r#"query={}{}&variables={{"n":1}}"#, encoded(PAGED), "&a".repeat(1_000));
    assert_eq!(form(late).price(), Ok(30));
}

#[test]
fn the_named_operation_is_charged_or_else_the_dearest() {
    let named = |name: &str| posted(json!({ "query": TWO, "operationName": name }));
    assert_eq!(named("Small").price(), Ok(1));
    assert_eq!(named("Small").query("operationName=Small").price(), Ok(1));
    assert_eq!(named("Small").query("operationName=Large").price(), Ok(70));
    assert_eq!(named("Other").price(), Ok(70));
    assert_eq!(query(TWO).price(), Ok(70));
    assert_eq!(query(TWO).query("operationName=Small").price(), Ok(70));
    let shared = "query A($n: Int = 2) { ...F } query B($n: Int = 800) { ...F } \
        fragment F on Query { a(first: $n) { id } }";
    assert_eq!(query(shared).price(), Ok(800));
    assert_eq!(posted(json!({ "query": shared, "operationName": "A" })).price(), Ok(2));
}

#[test]
fn a_batch_costs_its_sum() {
    let batch = json!([{ "query": REPOS }, { "query": "{ a }" }, { "query": PAGED, "variables": { "n": 8 } }]);
    assert_eq!(posted(batch.clone()).price(), Ok(560));
    assert_eq!(multipart(&[("name=operations", &batch.to_string())]).price(), Ok(560));
    assert_eq!(posted(json!({ "_json": batch })).price(), Ok(560));
    assert_eq!(json("[]").price(), Ok(1));
    assert_eq!(posted(vec![json!({ "query": "{ a }" }); 10_000].into()).price(), Ok(10_000));
    assert_refused(posted(vec![json!({}); 10_001].into()), TooManyFields);
}

#[test]
fn a_persisted_query_costs_the_default_or_the_maximum_or_a_page() {
    let persisted = json!({ "extensions": { "persistedQuery": { "sha256Hash": "ab" } } });
    let sent = posted(persisted.clone());
    let capped = GraphQlCost { max: Some(700), ..GraphQlCost::default() };
    assert_eq!(sent.price(), Ok(100));
    assert_eq!(sent.price_by(&capped), Ok(700));
    assert_eq!(sent.price_by(&GraphQlCost { persisted: Some(5), ..capped.clone() }), Ok(5));
    assert_eq!(posted(json!([persisted, persisted])).price_by(&capped), Ok(1_400));
    assert_eq!(url("documentId=ab").price(), Ok(100));
    assert_eq!(url("").price(), Ok(1));
}

#[test]
fn cheap_text_elsewhere_does_not_hide_a_persisted_query() {
    assert_eq!(posted(json!({ "documentId": "ab" })).query("query={a}").price(), Ok(100));
    assert_eq!(query("{ a }").query("documentId=ab").price(), Ok(100));
}

#[test]
fn a_request_with_two_readings_is_refused() {
    assert_refused(query(REPOS).query("query={a}"), Differing);
    assert_refused(typed("application/graphql", REPOS).query("query={a}"), Differing);
    assert_refused(posted(json!([{ "query": REPOS }])).query("query={a}"), Differing);
    assert_refused(
        posted(json!({ "query": PAGED, "variables": {} })).query("variables=[]"),
        Differing,
    );
    assert_refused(json(r#"{"query": "{ a }", "query": "{ b }"}"#), Repeated);
    assert_refused(posted(json!({ "query": ["{ a }"] })), NotText);
    assert_refused(posted(json!({ "query": PAGED, "variables": "{n: 1}" })), MalformedJson);
}

#[test]
fn the_whole_grammar_of_executable_documents_is_accepted() {
    let text = r#"
        # A comment with { and "
        "Describes it" query query("A size" $n: Int! = 3 @d, $l: [[ID!]]! = [["a"]]) @d(a: $n) {,
            on: fragment(s: """ } \""" # """, t: "\" } \u00e9 \u{1F600} é", e: "", f: -1.5E+3,
                o: {a: [{b: $l}, null], c: {}}, first: $n) { ... @d { query } ...fragment @d }
        }
        """Describes it""" fragment fragment on on @d { true { __typename } }"#;
    assert_costs(&[(text, 6), ("\u{feff}{a{b}#c\rd{e}}", 2)]);
}

#[test]
fn a_malformed_query_is_refused() {
    let texts = [
        "{",
        "{}",
        "{ a } }",
        "{ a(b: ) }",
        "{ a(b: [1) }",
        "{ a(b: \"c) }",
        "{ a(first: 01) }",
        "{ a: }",
        "{ ... }",
        "{ é }",
        "{ a #\u{2028}b { c }\n}",
        "type T { a: Int }",
        "fragment F on T { a }",
        "query ($n) { a }",
    ];
    for text in texts {
        assert_refused(query(text), MalformedQuery);
    }
    assert_refused(query("{ ...F }"), UnknownFragment);
    assert_refused(query("{ ...F } fragment F on T { a } fragment F on T { b }"), UnknownFragment);
}

#[test]
fn a_cycle_of_fragments_is_refused_even_if_unused() {
    let cycle = "fragment A on T { a { ...B } } fragment B on T { ... { ...A } }";
    assert_refused(query(&format!("{{ ...A }} {cycle}")), FragmentCycle);
    assert_refused(query(&format!("{{ a }} {cycle}")), FragmentCycle);
    assert_refused(query("{ ...A } fragment A on T { ...A }"), FragmentCycle);
}

#[test]
fn fragments_are_charged_at_every_spread_and_costs_saturate() {
    let doubling = |length| format!("{{ ...F0 }} {}", chain(length, "@ @").concat());
    assert_costs(&[
        (&doubling(40), 1 << 40),
        (&doubling(150), u64::MAX),
        ("{ a(first: 99999999999999999999999) { b(first: 2) { id } } }", u64::MAX),
    ]);
}

#[test]
fn nesting_and_size_have_limits() {
    let nested =
        |open: &str, depth: usize| format!("{{{}a{}", open.repeat(depth - 1), "}".repeat(depth));
    assert_costs(&[(&nested("a{", 200), 199), (&format!("{{{}}}", "a ".repeat(100_000)), 1)]);
    assert_refused(query(&nested("a{", 201)), QueryTooComplex);
    assert_refused(query(&nested("...{", 100_000)), QueryTooComplex);
    assert_refused(query(&format!("{{{}}}", "a ".repeat(100_001))), QueryTooComplex);

    let mut fragments = chain(20_000, "@");
    assert_refused(query(&format!("{{ ...F0 }} {}", fragments.concat())), QueryTooComplex);
    fragments.reverse();
    assert_refused(query(&format!("{} {{ a }}", fragments.concat())), QueryTooComplex);

    let (open, close) = ("[".repeat(100_000), "]".repeat(100_000));
    assert_costs(&[(&format!("query ($a: {open}T{close}) {{ a(b: {open}{close}) }}"), 1)]);
}

#[test]
fn a_request_above_a_maximum_is_refused_with_its_cost() {
    let rules = |max, max_depth| GraphQlCost { max, max_depth, ..GraphQlCost::default() };
    assert_eq!(query(REPOS).price_by(&rules(Some(551), Some(6))), Ok(551));
    let too_deep = GraphQlRefusal::TooDeep { cost: 2, depth: 3, max_depth: 2 };
    let through_fragment = query("{ a { ...F } } fragment F on T { b { c } }");
    assert_eq!(through_fragment.price_by(&rules(None, Some(2))), Err(too_deep));

    let batch = posted(json!([{ "query": REPOS }, { "query": REPOS }]));
    let refusal = batch.price_by(&rules(Some(1_000), None)).unwrap_err();
    let error = json!({
        "message": "The request costs 1102, and the most allowed is 1000.",
        "extensions": { "code": "query_too_costly" },
    });
    let body: Value = serde_json::from_str(&refusal.body()).unwrap();
    assert_eq!(body, json!({ "errors": [error], "extensions": { "cost": 1102 } }));
    assert_eq!(refusal.status(), 400);
}

#[test]
fn the_explanation_lists_each_field_with_its_share() {
    let explain = |text: &str| query(text).read(|sent| GraphQlCost::default().explain(sent));
    let explained = explain(REPOS).unwrap().remove(0);
    let fields = explained.fields.iter();
    let rows: Vec<_> =
        fields.map(|one| (one.name.as_str(), one.depth, one.page, one.cost)).collect();
    let expected = [
        ("viewer", 1, 1, 1),
        ("repos", 2, 50, 50),
        ("nodes", 3, 1, 0),
        ("issues", 4, 10, 500),
        ("nodes", 5, 1, 0),
        ("title", 6, 1, 0),
    ];
    assert_eq!((rows, explained.cost, explained.is_cut_short), (expected.to_vec(), 551, false));
    assert_eq!(explain(TWO).unwrap()[0].operation.as_deref(), Some("Large"));

    let huge = explain(&format!("{{ ...F0 }} {}", chain(40, "@ @").concat())).unwrap().remove(0);
    assert_eq!((huge.fields.len(), huge.cost, huge.is_cut_short), (1_000, 1 << 40, true));
}
