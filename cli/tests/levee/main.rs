//! The `levee` binary, and what it writes, in real Envoy.

mod agreement;
mod commands;
mod docs;
mod envoy;
mod replay;
mod rig;
mod run;
