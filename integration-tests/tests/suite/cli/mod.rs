//! Tests that run the `surebus` CLI as a child process.

mod arguments;
mod claim_check;
mod fixture;
mod outbox;
mod output;
mod parked;
mod permissions;
mod reference;
mod safety;
mod sending;
mod topology;
