//! Confirmed sends, many in flight on one link for each queue or topic.

mod destination;
mod send_loop;
mod sender;

pub(crate) use self::sender::MessageSender;
