//! The HTTP management API, and the Atom XML that it exchanges.

mod description;
mod fence_leases;
mod http;
mod spec;

pub(crate) use self::{
    description::{
        ACTIVE_COUNT, DEAD_LETTER_COUNT, EntityDescription, EntityKind, MutableSettings,
        SCHEDULED_COUNT, TRANSFER_DEAD_LETTER_COUNT,
    },
    http::ManagementClient,
    spec::{EntitySpec, REPLY_TTL},
};
