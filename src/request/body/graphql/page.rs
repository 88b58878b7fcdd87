//! What is known of the page size that a field asks for.

use crate::request::body::json::{Json, Kind};

/// The default stands for a value that is missing, `null` or below 1.
#[derive(Clone, Copy, Default)]
pub(super) struct Page {
    largest: u64,
    /// Whether the origin may also use a size that the request does not show.
    is_open: bool,
}

impl Page {
    pub const UNKNOWN: Page = Page { largest: 0, is_open: true };

    pub fn of_number(number: &str) -> Page {
        // The cast saturates, and makes 0 of a negative number.
        let largest = number.parse().unwrap_or_else(|_| number.parse().unwrap_or(0.0_f64) as u64);
        Page { largest, is_open: false }
    }

    /// Some origins take `"5000"` for a number.
    pub fn of_string(string: &str) -> Page {
        Page::of_number(string.trim()).and(Page::UNKNOWN)
    }

    pub fn of_json(value: Json<'_>) -> Page {
        match value.kind() {
            Kind::Null => Page::default(),
            Kind::Number => Page::of_number(value.source()),
            Kind::String if let Ok(Some(string)) = value.text() => Page::of_string(&string),
            _ => Page::UNKNOWN,
        }
    }

    /// Two arguments of one field. With `first: 5, last: null` the page has 5 items.
    pub fn and(self, other: Page) -> Page {
        Page { largest: self.largest.max(other.largest), is_open: self.is_open || other.is_open }
    }

    /// Two values of which the origin uses one. If one is missing, the origin may pick the size.
    pub fn or(self, other: Page) -> Page {
        let both = self.and(other);
        Page { is_open: both.is_open || self.largest.min(other.largest) == 0, ..both }
    }

    pub fn size(self, default_page: u64) -> u64 {
        if self.is_open || self.largest == 0 {
            self.largest.max(default_page)
        } else {
            self.largest
        }
    }
}
