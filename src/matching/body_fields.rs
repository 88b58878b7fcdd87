//! The fields that have been read from a request's body.

use alloc::borrow::Cow;

use crate::prelude::*;
use crate::request::body::FieldName;

#[derive(Default)]
pub struct BodyFields<'a>(Vec<(FieldName, Cow<'a, str>)>);

impl<'a> BodyFields<'a> {
    /// `values` has one for each of `names`.
    pub fn extend(&mut self, names: Vec<FieldName>, values: Vec<Option<Cow<'a, str>>>) {
        self.0
            .extend(names.into_iter().zip(values).filter_map(|(name, value)| Some((name, value?))));
    }

    pub fn get(&self, name: &FieldName) -> Option<&[u8]> {
        self.0.iter().find(|(own, _)| own == name).map(|(_, value)| value.as_bytes())
    }
}
