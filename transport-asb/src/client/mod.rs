//! The AMQP and HTTP clients of Service Bus, and the workarounds for `fe2o3-amqp`.

mod amqp_connection;
mod cbs;
mod command;
mod completions;
mod context;
mod entity;
mod link;
mod locked_receiver;
mod locks;
pub(crate) mod management;
mod outcomes;
mod peek;
mod receive_loop;
mod rpc;
mod send_queue;
mod session_factory;
mod timeouts;
mod token;

pub(crate) use self::{
    amqp_connection::Connection,
    command::{Command, Settlement},
    context::ClientContext,
    entity::{Entity, LockToken},
    link::{AttachedLink, SESSION_FILTER},
    locked_receiver::LockedReceiver,
    locks::{LockState, LockTable, compute_lock_deadlines},
    outcomes::{ObservedStream, Outcomes},
    peek::{PageReader, count_by_peeking, find_first_sequence},
    receive_loop::{LockedMessage, ReceiveLoop},
    send_queue::{SendJob, SendQueue},
    timeouts::{LINK_IDLE_TIMEOUT, THROTTLE_RETRY_DELAY, THROTTLE_RETRY_TIMEOUT, with_timeout},
};
