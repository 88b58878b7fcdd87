//! The admin API's `audit`: lists the audit log.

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
        let number = |name: &str, text: Option<String>, default: usize| match text {
            Some(text) => text.parse().map_err(|_| (400, format!("{name} must be a whole number"))),
            None => Ok(default),
        };
        let (offset, limit) =
            (number("offset", offset, 0)?, number("limit", limit, DEFAULT_LIMIT)?);
        let page = self.audit_log().page(self.limiter().backend(), offset, limit).await;
        page.map_err(|error| (503, format!("cannot read the audit log: {error}")))
    }
}
