//! Requests as a client would send them.

use levee::request::body::{
    Content, FieldName, GraphQlCost, GraphQlRefusal, Unreadable, count_items, read_fields,
};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

pub const JSON: &str = "application/json";
pub const FORM: &str = "application/x-www-form-urlencoded";
pub const MULTIPART: &str = "multipart/form-data; boundary=XyZ";

#[derive(Clone, Debug, Default)]
pub struct Sent {
    content_types: Vec<String>,
    content_encodings: Vec<String>,
    query: String,
    body: Vec<u8>,
}

pub fn untyped(body: impl AsRef<[u8]>) -> Sent {
    Sent { body: body.as_ref().to_vec(), ..Sent::default() }
}

pub fn typed(content_type: &str, body: impl AsRef<[u8]>) -> Sent {
    untyped(body).content_type(content_type)
}

pub fn json(body: impl AsRef<[u8]>) -> Sent {
    typed(JSON, body)
}

pub fn form(body: impl AsRef<[u8]>) -> Sent {
    typed(FORM, body)
}

pub fn url(query: &str) -> Sent {
    Sent::default().query(query)
}

/// Each part is what follows `form-data; ` in its head, and its content.
pub fn multipart_body(parts: &[(&str, &str)]) -> String {
    let part = |(head, content): &(&str, &str)| {
        format!("--XyZ\r\nContent-Disposition: form-data; {head}\r\n\r\n{content}\r\n")
    };
    parts.iter().map(part).collect::<String>() + "--XyZ--\r\n"
}

pub fn multipart(parts: &[(&str, &str)]) -> Sent {
    typed(MULTIPART, multipart_body(parts))
}

pub fn encoded(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

impl Sent {
    pub fn content_type(mut self, content_type: &str) -> Sent {
        self.content_types.push(content_type.into());
        self
    }

    pub fn encoding(mut self, coding: &str) -> Sent {
        self.content_encodings.push(coding.into());
        self
    }

    pub fn query(self, query: &str) -> Sent {
        Sent { query: query.into(), ..self }
    }

    pub fn read<T>(&self, reader: impl FnOnce(&Content) -> T) -> T {
        let types: Vec<_> = self.content_types.iter().map(String::as_bytes).collect();
        let encodings: Vec<_> = self.content_encodings.iter().map(String::as_bytes).collect();
        reader(&Content {
            content_types: &types,
            content_encodings: &encodings,
            query: self.query.as_bytes(),
            body: &self.body,
        })
    }

    pub fn fields(&self, names: &[&str]) -> Result<Vec<Option<String>>, Unreadable> {
        let names: Vec<_> = names.iter().map(|name| FieldName::parse(name).unwrap()).collect();
        self.read(|content| {
            let values = read_fields(&names, content)?;
            Ok(values.into_iter().map(|value| value.map(String::from)).collect())
        })
    }

    pub fn field(&self, name: &str) -> Result<Option<String>, Unreadable> {
        Ok(self.fields(&[name])?.remove(0))
    }

    pub fn items(&self, name: Option<&str>) -> Result<u64, Unreadable> {
        let name = name.map(|name| FieldName::parse(name).unwrap());
        self.read(|content| count_items(name.as_ref(), content))
    }

    pub fn price_by(&self, rules: &GraphQlCost) -> Result<u64, GraphQlRefusal> {
        self.read(|content| rules.price(content))
    }

    pub fn price(&self) -> Result<u64, GraphQlRefusal> {
        self.price_by(&GraphQlCost::default())
    }
}

#[track_caller]
pub fn all_give(name: &str, expected: Result<Option<&str>, Unreadable>, requests: &[Sent]) {
    for (index, sent) in requests.iter().enumerate() {
        let body = String::from_utf8_lossy(&sent.body);
        let expected = expected.map(|value| value.map(String::from));
        assert_eq!(sent.field(name), expected, "request {index}: ?{} {body:.200}", sent.query);
    }
}
