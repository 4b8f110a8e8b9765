//! Requests and their replies.

mod error;
mod listener;
mod requester;
mod responder;
mod unavailable;
mod waiters;

pub use error::RequestError;
pub(crate) use listener::ReplyListener;
pub(crate) use requester::send_request;
pub(crate) use responder::send_reply;
pub(crate) use unavailable::build_unavailable_reply;
