//! Assertions on text.

use std::fmt::Display;

/// Asserts that the text of `error` contains each of `parts`.
#[track_caller]
pub fn assert_contains_all(error: impl Display, parts: &[&str]) {
    let text = error.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in {text:?}");
    }
}
