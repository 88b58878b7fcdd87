//! Reads access logs once, sorts their requests by time, and runs them through the module.

mod bodies;
mod decoder;
mod entries;
mod formats;
mod gaps;
mod playback;
mod record;
mod sorter;
mod traffic;
mod unread;

pub use gaps::{gap, without_gaps};
pub use playback::{Played, play};
pub use record::{Body, Record, moment};
pub use sorter::Sorter;
pub use traffic::{Place, Source, Traffic};
