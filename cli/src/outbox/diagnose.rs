//! The outbox findings of `status` and `doctor`.

use surebus::{Finding, Severity};

use super::database::Database;
use crate::{
    error::{CliResult, Exit},
    terminal::redact,
};

impl Database {
    /// Returns at least one finding per outbox, or none if no database URL is set.
    pub(crate) async fn diagnose_outboxes(&self) -> Vec<Finding> {
        if !self.is_configured() {
            return Vec::new();
        }
        self.collect_findings().await.unwrap_or_else(|error| {
            // `DATABASE_URL` may be set for an application that has no outbox.
            let severity =
                if error.exit == Exit::Unavailable { Severity::Problem } else { Severity::Warning };
            let text = format!("the database was not checked: {}", redact(&error.message));
            vec![Finding::new(severity, "outbox", text)]
        })
    }

    async fn collect_findings(&self) -> CliResult<Vec<Finding>> {
        let mut findings = Vec::new();
        for outbox in self.open_outboxes(None).await? {
            let problems = outbox.diagnose().await?;
            if problems.is_empty() {
                let subject = format!("outbox {}", outbox.name());
                findings.push(Finding::new(
                    Severity::Ok,
                    subject,
                    "no row is dead, failing or overdue",
                ));
            }
            findings.extend(problems);
        }
        Ok(findings)
    }
}
