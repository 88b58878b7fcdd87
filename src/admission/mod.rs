//! Where admitted requests wait before they go on to the origin: for their turn in a paced queue, or for a permit.

mod adaptive;
mod backlog;
mod fair_queues;
mod permit;
mod queue;
mod shares;

pub(crate) use adaptive::OriginResult;
pub(crate) use fair_queues::{FairQueues, PermitResult};
pub(crate) use permit::{Permit, Ticket};
pub(crate) use queue::Queue;
