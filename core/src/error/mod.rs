//! The errors of a bus, a transport and a store.

mod bus;
mod store;
mod transport;

pub use bus::Error;
pub use store::StoreError;
pub use transport::{ErrorKind, TransportError};
