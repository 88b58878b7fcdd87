//! The readers of bodies, with no module, host or socket.

mod fields;
mod graphql;
mod items;
mod multipart;
mod properties;
mod sent;
