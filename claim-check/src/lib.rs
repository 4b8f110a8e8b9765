//! Blob stores for the claim check of surebus: local disk, S3 and Azure Blob.
//!
//! Applications enable the `claim-check` feature of `surebus`, and pass a [`Blobs`] to a
//! [`ClaimCheck`](surebus_core::ClaimCheck).
#![warn(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod blobs;
mod config;
mod error;
mod local;
mod store;

pub use blobs::Blobs;
pub use object_store;
