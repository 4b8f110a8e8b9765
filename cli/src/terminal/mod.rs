//! Terminal input and output. Results go to standard output, and all else to standard error.

mod escape;
mod fields;
mod progress;
mod secrets;
mod stderr;
mod stdout;

pub(crate) use fields::{Body, Fields};
pub(crate) use progress::ProgressTask;
pub(crate) use secrets::redact;
pub(crate) use stderr::{confirm, init_logging, print_error};
pub(crate) use stdout::{Terminal, output_error, pluralize, to_json_line, write_stdout};
