//! Counts, describes and removes endpoints.

pub(crate) mod counts;
mod diagnosis;
pub(crate) mod endpoints;
pub(crate) mod removal;
