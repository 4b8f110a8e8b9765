//! The result of a diagnosis.

use serde::Serialize;

/// One result of a diagnosis.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// How serious it is.
    pub severity: Severity,
    /// The endpoint or topic that it is about.
    pub subject: String,
    /// The condition that was found, and its fix.
    pub text: String,
}

/// How serious a [`Finding`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// The check passed.
    Ok,
    /// The check could not run, or its result needs review.
    Warning,
    /// The condition prevents the application from starting, or messages from arriving.
    Problem,
}

impl Finding {
    /// A finding about `subject`.
    pub fn new(severity: Severity, subject: impl Into<String>, text: impl Into<String>) -> Self {
        Self { severity, subject: subject.into(), text: text.into() }
    }
}
