//! Tells the broker what became of a delivery: [`decision`] chooses a settlement, and [`apply`] carries
//! it out.

mod apply;
mod copy;
mod crash_count;
mod decision;
mod fault;
mod receipt;
mod settler;

pub(crate) use apply::apply_settlement;
pub(crate) use crash_count::{
    CRASH_THRESHOLD, count_crashes, is_suspect, needs_count_reset, read_crash_count_header,
};
pub(crate) use decision::{Outcome, Settlement};
pub(crate) use settler::SettlementService;
