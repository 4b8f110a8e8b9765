//! Creates, verifies and restores the topology, and tracks which subscriptions exist.

mod discovery;
mod ensure;
mod fence;
mod provisioner;
mod restore;
mod subscribers;
mod validate;
mod verify;

pub(crate) use self::{
    discovery::{EntityDiscovery, discover_subscriptions},
    ensure::ensure_endpoint_subscriptions,
    fence::{DELETE_TIMEOUT, FENCE_PROBLEM, apply_fence, clear_fence, is_fenced, lift_fence},
    provisioner::Provisioner,
    subscribers::SubscriberCache,
    validate::{check_status, find_kind_mismatch},
};
