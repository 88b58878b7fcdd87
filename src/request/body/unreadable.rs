//! Why a body is refused before any policy counts it.

use core::fmt;

/// A request that an origin might read differently than Levee does, or that is over a limit.
///
/// It displays as a sentence for the client. The sentence holds nothing from the request, and no
/// character that JSON would have to escape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unreadable {
    /// Longer than `max_body`. Whoever collects the body finds this, since the readers get it whole.
    TooLarge,
    /// The client took too long to send it.
    TooSlow,
    /// The worker holds too many other bodies.
    NoRoom,
    /// Trailers came after some of the body had been taken out of the stream, which can then not be put back.
    HasTrailers,
    /// The origin answered from the fields in the URL before the request was decided.
    AnsweredEarly,
    TooManyFields,
    Compressed,
    Charset,
    TransferEncoding,
    MalformedJson,
    MalformedForm,
    MalformedMultipart,
    Repeated,
    Differing,
    NotText,
    MalformedQuery,
    UnknownFragment,
    FragmentCycle,
    QueryTooComplex,
}

impl Unreadable {
    pub fn status(self) -> u16 {
        match self {
            Self::TooLarge | Self::TooManyFields => 413,
            Self::Compressed | Self::Charset | Self::TransferEncoding => 415,
            Self::TooSlow => 408,
            Self::NoRoom => 503,
            _ => 400,
        }
    }

    /// A word for programs, logs and metrics.
    pub fn code(self) -> &'static str {
        match self {
            Self::TooLarge => "body_too_large",
            Self::TooSlow => "body_too_slow",
            Self::NoRoom => "no_room_for_body",
            Self::HasTrailers => "body_has_trailers",
            Self::AnsweredEarly => "answered_before_body",
            Self::TooManyFields => "too_many_fields",
            Self::Compressed => "compressed_body",
            Self::Charset => "unsupported_charset",
            Self::TransferEncoding => "encoded_part",
            Self::MalformedJson => "malformed_json",
            Self::MalformedForm => "malformed_form",
            Self::MalformedMultipart => "malformed_multipart",
            Self::Repeated => "repeated_field",
            Self::Differing => "differing_values",
            Self::NotText => "not_text",
            Self::MalformedQuery => "malformed_query",
            Self::UnknownFragment => "unknown_fragment",
            Self::FragmentCycle => "fragment_cycle",
            Self::QueryTooComplex => "query_too_complex",
        }
    }
}

impl fmt::Display for Unreadable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TooLarge => "The body is too large.",
            Self::TooSlow => "The body took too long to arrive.",
            Self::NoRoom => "The proxy has no room to hold the body. Try again.",
            Self::HasTrailers => "A body of this size cannot have trailers here. Send it without.",
            Self::AnsweredEarly => {
                "The origin did not wait for the body. Send the fields in the URL or in a body, not both."
            }
            Self::TooManyFields => "The request has too many fields, parts or batched queries.",
            Self::Compressed => "The body is compressed. Send it without a Content-Encoding.",
            Self::Charset => "The body's charset is not supported. Send it as UTF-8.",
            Self::TransferEncoding => {
                "A field has a Content-Transfer-Encoding. Send it as plain text."
            }
            Self::MalformedJson => "The request holds malformed JSON.",
            Self::MalformedForm => "A field has a %u escape. Percent-encode it as UTF-8.",
            Self::MalformedMultipart => "The multipart body or its boundary is malformed.",
            Self::Repeated => "A field is repeated. Send it once.",
            Self::Differing => "A field can be read with differing values. Send it in one place.",
            Self::NotText => "A field holds a list, an object, a file or binary data, not text.",
            Self::MalformedQuery => "The GraphQL query is malformed.",
            Self::UnknownFragment => "A GraphQL fragment is not defined, or is defined twice.",
            Self::FragmentCycle => "The GraphQL query's fragments form a cycle.",
            Self::QueryTooComplex => "The GraphQL query has too many fields or levels of nesting.",
        })
    }
}

impl core::error::Error for Unreadable {}
