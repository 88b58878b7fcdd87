//! Keys from the path, keys in any letter case, and API keys in several places.

use super::*;

const PER_PROJECT: &str = r#""route": "/projects/{projectId}/*", "key": "path:projectId""#;

/// Whether a request spends the allowance of an earlier one from another address. Both scopes must agree.
#[track_caller]
fn shares_counter(top_level: &str, fields: &str, first: &Request, second: &Request) -> bool {
    let [local, central] =
        in_both_scopes(top_level, &format!("{ONE_A_MINUTE}, {fields}")).map(|mut proxy| {
            statuses(&mut proxy, [first.clone().from("1.1.1.1"), second.clone().from("2.2.2.2")])
        });
    assert_eq!(local, central);
    assert!(matches!(local[..], [200, 200 | 429]), "{local:?}");
    local[1] == 429
}

#[track_caller]
fn assert_paths(fields: &str, first: &str, same: &[&str], other: &[&str]) {
    for path in same.iter().chain(other) {
        let is_shared = shares_counter("", fields, &Request::get(first), &Request::get(path));
        assert_eq!(is_shared, same.contains(path), "{path} after {first}");
    }
}

#[test]
fn all_spellings_of_a_path_are_one_counter() {
    let same = [
        "/a/b?page=2",
        "//A/./%62/",
        "/a;v=1\\b",
        "/a%2Fb",
        "/a/x/../b",
        "/a//../b",
        "/index.php/a/b",
    ];
    assert_paths(r#""key": "path""#, "/a/b", &same, &["/a", "/a/b/c", "/a/%2562"]);
    assert_paths(r#""key": "path""#, "/", &["//", "/?a"], &["/a"]);
}

#[test]
fn invented_path_info_earns_no_counter_unless_the_route_names_it() {
    assert_paths(r#""key": "path""#, "/shop.php/1", &["/shop.php/2", "/shop.php"], &["/a.php/1"]);
    assert_paths(r#""key": "path""#, "/index.php/1", &[], &["/index.php/2"]);
    assert_paths(r#""key": "path", "route": "/index.php""#, "/index.php/1", &["/index.php/2"], &[]);
    assert_paths(
        r#""key": "path", "route": "/shop.php/{id}""#,
        "/shop.php/1",
        &[],
        &["/shop.php/2"],
    );
}

#[test]
fn a_named_segment_is_counted_under_every_value_that_an_origin_could_read() {
    let same = [
        "/projects/ann",
        "/Projects/%41nn;x/b?id=bob",
        "/projects/bob/../ann/a",
        "/projects/ann/../bob/a",
        "/projects/ann/../../elsewhere",
        "/index.php/projects/ann/a",
    ];
    assert_paths(PER_PROJECT, "/projects/ann/a", &same, &["/projects/bob/ann", "/projects/anne"]);
    let exact = r#""route": "/repos/{name}", "key": "path:name""#;
    assert_paths(exact, "/repos/a%2Fb", &["/repos/A%2fb/"], &["/repos/a%2Fc"]);
}

#[test]
fn a_path_with_several_spellings_of_one_value_is_charged_once() {
    for fields in [PER_PROJECT, r#""key": "path""#] {
        for mut proxy in in_both_scopes("", &format!(r#""limit": 3, "window": "1m", {fields}"#)) {
            assert_eq!(proxy.admitted(5, &Request::get("/projects/%61nn/a")), 3, "{fields}");
        }
    }
}

#[test]
fn the_most_specific_route_says_where_the_segment_is() {
    let fields = r#""route": ["/users/{id}/*", "/users/by-name/{id}"], "key": "path:id""#;
    assert_paths(fields, "/users/by-name/ann", &["/users/ann/posts"], &["/users/by-name/bob"]);
}

#[track_caller]
fn assert_refused(fields: &str, refused: &[&str], admitted: &[&str]) {
    for mut proxy in
        in_both_scopes("", &format!(r#""name": "p", "limit": 0, "window": "1m", {fields}"#))
    {
        for path in refused.iter().chain(admitted) {
            assert_eq!(proxy.send(Request::get(path)).forwarded, admitted.contains(path), "{path}");
        }
    }
}

#[test]
fn a_condition_on_the_path_applies_its_policy_under_any_reading() {
    assert_refused(
        r#""when": {"path": ["/Admin/*", "*/.env", "/caf%C3%A9/", "/login.php", "/"]}"#,
        &["//%61dmin/a", "/admin/../a", "/.env", "/a/.env?b", "/CAF%C3%89", "/login.php/a", "/?a"],
        &["/a?/admin/a", "/a.env"],
    );
    assert_refused(
        r#""unless": {"path": "/static/*"}"#,
        &["/a", "/static/../a", "/a/../static/b"],
        &["/static/a", "/Static//a"],
    );
}

#[test]
fn a_condition_on_a_segment_goes_by_its_own_policy_s_route() {
    assert_refused(
        r#""route": "/{id}/{b}", "when": {"path:id": "a*"}}, {"name": "q", "limit": 0, "window": "1m",
           "route": "/{a}/{id}", "when": {"path:id": "b"}"#,
        &["/Ann/x", "/x/%62"],
        &["/b/ann", "/x/y"],
    );
    assert_refused(
        r#""route": "/files/{id}/*", "unless": {"path:id": "public"}"#,
        &["/files/ann", "/files/ann/../public", "/files/public/../ann"],
        &["/files/public/a"],
    );
}

#[test]
fn a_condition_on_the_api_key_sees_every_place() {
    let mut proxy =
        Harness::new(file(PLACES, r#""action": "deny", "name": "p", "when": {"api_key": "a"}"#));
    let requests = [authorized("Basic YTo="), authorized("Basic YTo=").key("b"), with_key("b")];
    assert_eq!(statuses(&mut proxy, requests), [403, 403, 200]);
}

#[test]
fn logs_name_a_path_or_a_basic_key_only_by_a_hash() {
    let in_path = Request::get("/projects/secret");
    for (top_level, fields, part, request) in [
        ("", PER_PROJECT, "path:projectId", in_path.clone()),
        ("", r#""key": "path""#, "path", in_path),
        (
            r#""api_key": "basic","#,
            r#""key": "api_key""#,
            "api_key",
            authorized("Basic c2VjcmV0Og=="),
        ),
    ] {
        let top_level = format!(r#"{top_level} "log_refusals": true,"#);
        let mut proxy = Harness::new(file(&top_level, &format!("{ONE_A_MINUTE}, {fields}")));
        proxy.send(&request);
        let client = proxy.send(&request).client.unwrap();
        let hash = client.strip_prefix(&format!("{part}#")).unwrap();
        assert!(hash.len() == 8 && hash.bytes().all(|byte| byte.is_ascii_hexdigit()), "{client}");
        proxy.advance(seconds(2));
        let logs = proxy.logs().join("\n");
        assert!(logs.contains(&client) && !logs.contains("secret"), "{logs}");
    }
}

#[test]
fn ignore_case_trims_values_and_folds_them_in_every_script() {
    let user = |name: &str| Request::get(format!("/?user={name}"));
    let fields = r#""key": "query:user", "ignore_case": true"#;
    for (first, second) in [
        ("ann", "+ANN%09%00"),
        ("ann", "Ann&user=aNN"),
        ("émile", "\u{a0}ÉMILE\u{3000}"),
        ("straße", "STRASSE"),
        ("οδος", "ΟΔΟΣ"),
        ("kim", "\u{212a}İM"),
        ("a%FF", "A%FF"),
    ] {
        assert!(shares_counter("", fields, &user(first), &user(second)), "{second}");
    }
    for (first, second) in [("ann", "an+n"), ("emile", "émile"), ("a%FF", "a%FE"), ("+", "+")] {
        assert!(!shares_counter("", fields, &user(first), &user(second)), "{second}");
    }
    assert!(!shares_counter("", r#""key": "query:user""#, &user("ann"), &user("Ann")));
    let fields = format!(r#"{PER_PROJECT}, "ignore_case": true"#);
    assert_paths(&fields, "/projects/%C3%A9", &["/projects/%C3%89%20"], &[]);
}

#[test]
fn cookies_that_differ_only_in_case_or_spaces_are_charged_once() {
    let fields = r#""limit": 2, "window": "1m", "key": "cookie:user", "ignore_case": true"#;
    for mut proxy in in_both_scopes("", fields) {
        let cookies = ["user=Ann; user=%20ann", "user=ANN", "user=ann+"];
        let requests = cookies.map(|cookie| Request::get("/").header("cookie", cookie));
        assert_eq!(statuses(&mut proxy, requests), [200, 200, 429]);
    }
}

const PLACES: &str = r#""api_key": ["header:x-api-key", "query:key", "bearer", "basic"],"#;

fn authorized(credentials: &str) -> Request {
    Request::get("/").header("authorization", credentials)
}

#[test]
fn a_key_is_one_account_in_whichever_places_it_comes() {
    let mut fleet = fleet(two_plans(PLACES, 0, 8, r#""window": "month", "strict": true"#));
    let requests = [
        with_key("pro"),
        Request::get("/?key=pro"),
        authorized("Bearer pro"),
        authorized("Basic cHJvOg=="), // pro:
        authorized("basic  cHJvOng"), // pro:x
        authorized("Basic OnBybw=="), // :pro
        authorized("Basic cH*Jv"),    // pro
        authorized("Bearer pro").key("pro"),
    ];
    assert_eq!(statuses(&mut fleet, requests), [200; 8]);
    assert_eq!(fleet.send(with_key("pro")).status, 429);
}

#[test]
fn different_keys_in_two_places_or_in_two_readings_get_400() {
    for mut proxy in in_both_scopes(PLACES, &format!(r#"{ONE_A_MINUTE}, "key": "api_key""#)) {
        let requests = [
            Request::get("/?key=a").key("b"),
            authorized("Bearer a").key("b"),
            authorized("Basic YTo=").key("b"),
            authorized("Basic YTo=").header("authorization", "Basic Yjo="),
            authorized("Digest a").header("authorization", "Basic Yjo="),
            authorized("Basic YTo= Bearer b"),
            authorized("Basic YWJ-Og=="),
            authorized("Basic YQ==Yjo="),
        ];
        assert_eq!(statuses(&mut proxy, requests), [400; 8]);
    }
}

#[test]
fn basic_credentials_without_a_key_are_counted_by_address() {
    for credentials in ["Basic", "Basic Og==", "Basic !!!", "Digest a=1, b=2"] {
        let request = authorized(credentials);
        assert!(
            !shares_counter(PLACES, r#""key": "api_key""#, &request, &request),
            "{credentials}"
        );
    }
}
