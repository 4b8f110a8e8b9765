//! Classifies the errors of the service and of the client libraries, and converts them for the bus.

mod amqp;
mod classify;
mod client_error;
mod http;

pub(crate) use self::{
    amqp::{convert_rejection, to_client_error},
    classify::Cause,
    client_error::{ClientError, config_error},
    http::{convert_http_error, parse_error_detail},
};
