//! Why a GraphQL request is refused before any policy counts it.

use core::fmt;

use crate::prelude::*;
use crate::request::body::Unreadable;

/// It displays as a sentence for the client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GraphQlRefusal {
    Unreadable(Unreadable),
    TooCostly { cost: u64, max: u64 },
    TooDeep { cost: u64, depth: usize, max_depth: usize },
}

impl GraphQlRefusal {
    pub fn status(self) -> u16 {
        match self {
            Self::Unreadable(unreadable) => unreadable.status(),
            Self::TooCostly { .. } | Self::TooDeep { .. } => 400,
        }
    }

    /// A word for programs, logs and metrics.
    pub fn code(self) -> &'static str {
        match self {
            Self::Unreadable(unreadable) => unreadable.code(),
            Self::TooCostly { .. } => "query_too_costly",
            Self::TooDeep { .. } => "query_too_deep",
        }
    }

    /// The request's cost, if it could be priced.
    pub fn cost(self) -> Option<u64> {
        match self {
            Self::Unreadable(_) => None,
            Self::TooCostly { cost, .. } | Self::TooDeep { cost, .. } => Some(cost),
        }
    }

    /// The JSON body of a GraphQL response that reports this refusal.
    pub fn body(self) -> String {
        GraphQlRefusal::body_of(self.code(), &self.to_string(), self.cost())
    }

    /// The same for any error. `message` must have no character that JSON would have to escape.
    pub fn body_of(code: &str, message: &str, cost: Option<u64>) -> String {
        let error = format!(r#"{{"message": "{message}", "extensions": {{"code": "{code}"}}}}"#);
        match cost {
            Some(cost) => format!(r#"{{"errors": [{error}], "extensions": {{"cost": {cost}}}}}"#),
            None => format!(r#"{{"errors": [{error}]}}"#),
        }
    }
}

impl From<Unreadable> for GraphQlRefusal {
    fn from(unreadable: Unreadable) -> Self {
        Self::Unreadable(unreadable)
    }
}

impl fmt::Display for GraphQlRefusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unreadable(unreadable) => unreadable.fmt(f),
            Self::TooCostly { cost, max } => {
                write!(f, "The request costs {cost}, and the most allowed is {max}.")
            }
            Self::TooDeep { depth, max_depth, .. } => {
                write!(f, "The query is {depth} fields deep, and the most allowed is {max_depth}.")
            }
        }
    }
}
