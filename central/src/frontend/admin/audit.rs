//! The admin API's `audit`: lists the audit log.

use super::input::whole_number;
use crate::frontend::audit::AuditPage;
use crate::frontend::service::Service;

const DEFAULT_LIMIT: usize = 50;

impl Service {
    /// Takes the query's parameters. The error is a status and its reason.
    pub(super) async fn audit_page(
        &self,
        offset: Option<String>,
        limit: Option<String>,
    ) -> Result<AuditPage, (u16, String)> {
        let (offset, limit) =
            (whole_number("offset", offset, 0)?, whole_number("limit", limit, DEFAULT_LIMIT)?);
        let page = self.audit_log().page(self.limiter().backend(), offset, limit).await;
        page.map_err(|error| (503, format!("cannot read the audit log: {error}")))
    }
}
