//! The `levee` binary, and what it writes, in real Envoy.

mod abuse;
mod agreement;
mod commands;
mod directory;
mod docs;
mod envoy;
mod fleet;
mod formats;
mod replay;
mod rig;
mod run;
mod scenarios;
mod serve;
mod tune;
