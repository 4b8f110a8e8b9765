//! Assembles the components, and has every method of [`Bus`].

mod admin;
mod builder;
mod components;
mod dispatch;
mod handle;
mod lifecycle;
mod requests;
mod schedule;
mod sending;
mod signal;
mod startup;

pub use builder::BusBuilder;
pub use dispatch::DispatchError;
pub use handle::Bus;
pub use signal::shutdown_signal;
