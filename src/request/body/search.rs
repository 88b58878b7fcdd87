//! Collects what a request holds under the wanted names, from each place where an origin may look.

use alloc::borrow::Cow;

use super::Unreadable;
use super::json::{Json, Kind};
use super::name::{Effect, FieldName, FormKey, path_below};
use crate::prelude::*;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    Query,
    Json,
    Form,
    Multipart,
    /// The query or the form, as read by an origin that also separates fields at semicolons.
    Semicolons,
    /// The whole body, as the text of a GraphQL query.
    Text,
    /// The JSON in the `operations` field of a GraphQL upload.
    Operations,
}

#[derive(Clone)]
pub(super) enum Value<'a> {
    Text(Cow<'a, str>),
    Json(Json<'a>),
    /// A file, or a list or an object in a form's notation.
    Other,
}

impl<'a> Value<'a> {
    pub fn text(&self) -> Result<Option<Cow<'a, str>>, Unreadable> {
        match self {
            Value::Text(text) => Ok(Some(text.clone())),
            Value::Json(json) => json.text(),
            Value::Other => Err(Unreadable::NotText),
        }
    }
}

#[derive(Clone)]
pub(super) struct Found<'a> {
    /// Its index among the wanted names.
    pub name: usize,
    pub place: Place,
    /// Whether it is sent so plainly that any origin that reads this place finds it.
    pub is_plain: bool,
    pub value: Value<'a>,
}

/// A field of a query, a form or a multipart body.
pub(super) struct FormField<'k> {
    pub key: &'k str,
    pub place: Place,
    pub is_plain: bool,
}

/// The fields found so far. Each name is found at most once in each place.
#[derive(Clone)]
pub(super) struct Search<'n, 'a> {
    names: &'n [FieldName],
    found: Vec<Found<'a>>,
}

impl<'n, 'a> Search<'n, 'a> {
    pub fn new(names: &'n [FieldName]) -> Self {
        Search { names, found: Vec::new() }
    }

    pub fn found(&self, name: usize) -> impl Iterator<Item = &Found<'a>> {
        self.found.iter().filter(move |found| found.name == name)
    }

    pub fn add(&mut self, found: Found<'a>) -> Result<(), Unreadable> {
        if self.found(found.name).any(|earlier| earlier.place == found.place) {
            return Err(Unreadable::Repeated);
        }
        self.found.push(found);
        Ok(())
    }

    /// `value` is called only for a wanted field, so that no other is decoded or refused.
    pub fn add_form_field(
        &mut self,
        field: FormField<'_>,
        value: &dyn Fn() -> Result<Value<'a>, Unreadable>,
    ) -> Result<(), Unreadable> {
        let key = FormKey::new(field.key);
        for (index, name) in self.names.iter().enumerate() {
            let value = match name.in_form(&key) {
                Some(Effect::Field) => value()?,
                Some(Effect::Inside) => Value::Other,
                None => continue,
            };
            let is_plain = field.is_plain && field.key == name.as_str();
            self.add(Found { name: index, place: field.place, is_plain, value })?;
        }
        Ok(())
    }

    pub fn add_object(&mut self, object: Json<'a>, place: Place) -> Result<(), Unreadable> {
        let paths: Vec<_> = self.names.iter().map(FieldName::as_str).enumerate().collect();
        self.add_members(object, place, &paths)
    }

    /// `paths` has the index of each name that leads into this object, and the rest of that name.
    fn add_members(
        &mut self,
        object: Json<'a>,
        place: Place,
        paths: &[(usize, &str)],
    ) -> Result<(), Unreadable> {
        object.for_each(&mut |key, value| {
            let mut deeper = Vec::new();
            for &(name, path) in paths {
                match path_below(key, path) {
                    Some("") => {
                        let is_plain = key == path;
                        self.add(Found { name, place, is_plain, value: Value::Json(value) })?;
                    }
                    Some(rest) if value.kind() == Kind::Object => deeper.push((name, rest)),
                    _ => {}
                }
            }
            if deeper.is_empty() { Ok(()) } else { self.add_members(value, place, &deeper) }
        })
    }
}
