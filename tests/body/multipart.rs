//! `body:NAME` in multipart bodies.

use levee::request::body::Unreadable::*;

use crate::sent::*;

const USER: (&str, &str) = ("name=\"user\"", "bob");

#[test]
fn the_boundaries_of_common_clients_are_accepted() {
    let parameters = [
        ("boundary=----WebKitFormBoundary7MA4YWxk", "----WebKitFormBoundary7MA4YWxk"),
        ("charset=UTF-8;boundary=a-b_c", "a-b_c"),
        ("boundary=\"----=_Part_0_1.2\"; charset=utf-8", "----=_Part_0_1.2"),
        ("boundary=\"boundary_.oOo._MTI/Mw==\"", "boundary_.oOo._MTI/Mw=="),
        ("Boundary=\"simple boundary\"", "simple boundary"),
    ];
    let requests = parameters.map(|(parameter, boundary)| {
        let body = multipart_body(&[USER]).replace("XyZ", boundary);
        typed(&format!("multipart/form-data; {parameter}"), body)
    });
    all_give("user", Ok(Some("bob")), &requests);
}

#[test]
fn ordinary_parts_are_accepted() {
    let java = "name=\"user\"\r\nContent-Type: text/plain; charset=ISO-8859-1\r\nContent-Transfer-Encoding: 8bit";
    let file = "name=f; filename=\"my name=a;b\\\"; filename*=utf-8''a\r\nContent-Type: text/csv; charset=utf-16\r\nContent-Transfer-Encoding: base64";
    let requests = [
        multipart(&[(java, "bob")]),
        multipart(&[("name=user", "bob"), (file, "\0\r\n--Xy\r\nname=\"user\"\n")]),
        multipart(&[("name=\"f\"; filename=\"\"", ""), ("name=\"_charset_\"", "UTF-8"), USER]),
        typed(MULTIPART, format!("This is MIME.\r\n{}", multipart_body(&[USER]).trim_end())),
    ];
    all_give("user", Ok(Some("bob")), &requests);
}

#[test]
fn a_part_is_found_under_each_name_that_an_origin_gives_it() {
    let heads = ["NAME=USER", "name='user'", r#"name="us\er""#, "name = \" user \"", "name=user x"];
    all_give("user", Ok(Some("bob")), &heads.map(|head| multipart(&[(head, "bob")])));
    let by_id = "--XyZ\r\nContent-ID: user\r\n\r\nbob\r\n--XyZ--";
    all_give("user", Ok(Some("bob")), &[typed("multipart/mixed; boundary=XyZ", by_id)]);
}

#[test]
fn a_part_with_an_unclear_name_is_refused() {
    let heads = [
        "name=a; name=user",
        "name=a; x=\"; name=user\"",
        "name=a\r\nContent-Disposition: form-data; name=user",
        "name*=UTF-8''%75ser",
        "name=\"=?UTF-8?B?dXNlcg==?=\"",
        "na\r\n me=user",
        "name=a\nX: y",
    ];
    all_give("user", Err(MalformedMultipart), &heads.map(|head| multipart(&[(head, "bob")])));
}

#[test]
fn an_unclear_boundary_is_refused() {
    let parameters = [
        "",
        "; boundary=",
        "; boundary=other",
        "; boundary=a; boundary=XyZ",
        "; xboundary=a; boundary=XyZ",
        "; boundary=XyZ; boundary*0=a",
        "; boundary= XyZ",
        "; boundary=\"XyZ,a\"",
    ];
    let requests = parameters
        .map(|rest| typed(&format!("multipart/form-data{rest}"), multipart_body(&[USER])));
    all_give("user", Err(MalformedMultipart), &requests);
}

#[test]
fn framing_on_which_origins_disagree_is_refused() {
    let body = multipart_body(&[USER]);
    let stray = "Content-Disposition: form-data; name=user\r\n\r\neve\r\n";
    let bodies = [
        body.replace("\r\n", "\n"),
        body.replace("--XyZ--\r\n", ""),
        body.replace("bob\r\n", "bob\n"),
        body.replace("bob", "bob--XyZ"),
        body.replacen("--XyZ", "--XyZ ", 1),
        body.repeat(2),
        format!("{stray}{body}"),
        format!("{body}{stray}"),
    ];
    all_give("user", Err(MalformedMultipart), &bodies.map(|body| typed(MULTIPART, body)));
}

#[test]
fn a_file_or_an_encoded_part_in_the_fields_name_is_refused() {
    let with = |rest: &str| [multipart(&[(&format!("name=user{rest}"), "Ym9i")])];
    all_give("user", Err(NotText), &with("; filename=\"a.txt\""));
    all_give("user", Err(NotText), &with("\r\nContent-Type: multipart/mixed; boundary=in"));
    all_give("user", Err(TransferEncoding), &with("\r\nContent-Transfer-Encoding: base64"));
    all_give("user", Err(Charset), &with("\r\nContent-Type: text/plain; charset=utf-16le"));
    all_give("user", Err(Charset), &[multipart(&[("name=_charset_", "IBM037"), USER])]);
}

#[test]
fn parts_and_their_heads_have_limits() {
    all_give("user", Ok(None), &[multipart(&vec![("name=a", ""); 4_096])]);
    all_give("user", Err(TooManyFields), &[multipart(&vec![("name=a", ""); 4_097])]);
    let head = format!("name=a; filename={}", "a".repeat(8_192));
    all_give("user", Err(MalformedMultipart), &[multipart(&[(&head, "")])]);
}
