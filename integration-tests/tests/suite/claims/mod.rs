//! The claim check's blob stores, and the cases that the conformance suite cannot cover.

mod backends;
mod completions;
mod inbox;
mod options;
