/// The error of a store call. Its text names the resource, the cause and the fix, and never contains a
/// credential or a payload.
///
/// | constructor | [`is_outage`](Self::is_outage) | [`is_environment_fault`](Self::is_environment_fault) |
/// |---|---|---|
/// | [`unavailable`](Self::unavailable) | yes | no |
/// | [`degraded`](Self::degraded), [`conflict`](Self::conflict) | yes | yes |
/// | [`misconfigured`](Self::misconfigured) | no | yes |
/// | [`refused`](Self::refused) | no | no |
#[derive(Clone, Debug, thiserror::Error)]
#[error("{text}")]
pub struct StoreError {
    kind: Kind,
    text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Unavailable,
    Degraded,
    Conflict,
    Misconfigured,
    Refused,
}

impl StoreError {
    /// The store is unreachable or overloaded. The call may or may not have taken effect.
    ///
    /// If one message causes this repeatedly while other calls succeed, it counts as a failed attempt.
    pub fn unavailable(text: impl Into<String>) -> Self {
        Self { kind: Kind::Unavailable, text: text.into() }
    }

    /// The store reports a temporary fault of its own, such as a full disk, a read-only session or a
    /// lock timeout.
    pub fn degraded(text: impl Into<String>) -> Self {
        Self { kind: Kind::Degraded, text: text.into() }
    }

    /// The transaction conflicted with a concurrent one, in a deadlock or a serialization failure.
    pub fn conflict(text: impl Into<String>) -> Self {
        Self { kind: Kind::Conflict, text: text.into() }
    }

    /// The store refuses the call for any message until an operator acts, as for a missing
    /// permission or table.
    pub fn misconfigured(text: impl Into<String>) -> Self {
        Self { kind: Kind::Misconfigured, text: text.into() }
    }

    /// The store refuses this call's data, as for a violated constraint.
    pub fn refused(text: impl Into<String>) -> Self {
        Self { kind: Kind::Refused, text: text.into() }
    }

    /// Whether the same call can succeed later with no change of configuration.
    pub fn is_outage(&self) -> bool {
        matches!(self.kind, Kind::Unavailable | Kind::Degraded | Kind::Conflict)
    }

    /// Whether the cause is known not to be the message, so that it never counts as a failed attempt.
    pub fn is_environment_fault(&self) -> bool {
        matches!(self.kind, Kind::Degraded | Kind::Conflict | Kind::Misconfigured)
    }

    /// Whether it was made by [`conflict`](Self::conflict).
    pub fn is_conflict(&self) -> bool {
        self.kind == Kind::Conflict
    }
}
