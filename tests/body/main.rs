//! The readers of bodies, with no module, host or socket.

mod fields;
mod frames;
mod graphql;
mod items;
mod multipart;
mod properties;
mod sent;
