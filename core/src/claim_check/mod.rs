//! Bodies that are too large for a broker are kept in a blob store, and a reference is sent instead.
//!
//! The rest of the bus calls only [`ClaimCheckStage`]. Only [`key`] builds the keys of the store.

mod config;
mod download;
mod error;
mod key;
mod options;
mod pin;
pub(crate) mod reference;
mod runtime;
mod stage;
mod sweep;
mod upload;
mod upload_cache;

pub use config::ClaimCheck;
pub(crate) use download::Download;
pub use error::ClaimError;
pub(crate) use key::Pin;
pub use options::ClaimCheckOptions;
pub(crate) use stage::ClaimCheckStage;
