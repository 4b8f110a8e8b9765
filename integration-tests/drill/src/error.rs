//! The error type of the drill.

/// An error that prevents a drill from running. A violated rule is part of the `Report` instead.
pub type Error = Box<dyn std::error::Error + Send + Sync>;
