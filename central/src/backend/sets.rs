//! Changes a set of records safely while other callers and replicas change it too.

use std::sync::Arc;

use levee::Timestamp;

use super::{Backend, RecordSet, SetEdit, SetWrite};
use crate::StoreError;

/// Each conflict means that another change was stored, so this many callers can act at once.
const ATTEMPTS: usize = 100;

/// Stores the edit that `plan` makes from the set, and drops the set's expired records. `plan` is
/// called again whenever another change came first, and can refuse with an error of its own.
///
/// Returns the set as it now is, and what else `plan` returned. On the embedded backend the future
/// is ready at once, and needs no runtime.
pub async fn change_set<T, E: From<StoreError>>(
    backend: &(impl Backend + ?Sized),
    name: &str,
    now: Timestamp,
    mut plan: impl FnMut(&RecordSet) -> Result<(SetEdit, T), E>,
) -> Result<(Arc<RecordSet>, T), E> {
    for _ in 0..ATTEMPTS {
        let old = backend.read_set(name).await?;
        let (mut edit, outcome) = plan(&old)?;
        if edit.is_empty() {
            return Ok((old, outcome));
        }
        edit.remove.extend(old.expired_ids(now));
        if let SetWrite::Stored(new) = backend.write_set(name, old, edit, now).await? {
            return Ok((new, outcome));
        }
    }
    Err(StoreError::Contended.into())
}
