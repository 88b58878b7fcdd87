//! What a request costs under one policy.

use crate::Units;
use crate::config::{BodyCost, LlmCost};
use crate::prelude::*;
use crate::request::body::GraphQlCost;
use crate::request::route::Pattern;

#[derive(Clone, Debug)]
pub struct Cost {
    pub default: Units,
    /// The most specific first.
    pub routes: Vec<(Pattern, Units)>,
    /// The origin's header, or else trailer, whose value replaces what was charged up front.
    pub response_header: Option<String>,
    pub body: Option<BodyCost>,
}

impl Cost {
    /// The same for every request.
    pub fn flat(units: Units) -> Cost {
        Cost { default: units, routes: Vec::new(), response_header: None, body: None }
    }

    pub fn graphql(&self) -> Option<&GraphQlCost> {
        match &self.body {
            Some(BodyCost::GraphQl(graphql)) => Some(graphql),
            _ => None,
        }
    }

    pub fn llm(&self) -> Option<&LlmCost> {
        match &self.body {
            Some(BodyCost::Llm(llm)) => Some(llm),
            _ => None,
        }
    }

    pub fn all(&self) -> impl Iterator<Item = Units> {
        self.routes.iter().map(|(_, cost)| *cost).chain([self.default])
    }

    /// The least that a request which spends anything spends.
    pub fn cheapest(&self) -> Units {
        if self.graphql().is_some() {
            return 1;
        }
        self.all().filter(|&cost| cost > 0).min().unwrap_or(1)
    }
}
