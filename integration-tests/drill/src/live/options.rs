//! The command line of the drill.

use std::time::Duration;

use clap::Parser;
use serde::Serialize;

use crate::{InjectedBug, Plan, servers::BrokerKind};

pub(super) const SENDER_COUNT: u64 = 32;

/// Kills producers, relays, consumers and servers under load, and checks that every accepted message
/// is handled or parked. The last line of the output is JSON, and the status is 0 if every rule held.
#[derive(Parser, Serialize)]
#[command(name = "scripts/drill")]
pub struct Options {
    pub(super) transport: BrokerKind,
    /// How many messages to send.
    #[arg(long, default_value_t = 2000, conflicts_with = "soak")]
    #[serde(skip)]
    pub(super) messages: u64,
    /// How many processes to kill with SIGKILL.
    #[arg(long, default_value_t = 4, conflicts_with = "soak")]
    #[serde(skip)]
    pub(super) kills: usize,
    /// How many other faults to inject [default: one per kill until each kind has occurred, and
    /// then one per two kills]
    #[arg(long, conflicts_with = "soak")]
    #[serde(skip)]
    pub(super) faults: Option<usize>,
    /// Inject each kind of fault once, instead of --faults.
    #[arg(long, conflicts_with_all = ["soak", "faults"])]
    #[serde(skip)]
    pub(super) all_faults: bool,
    /// Inject only the kinds of fault whose name contains one of these, such as `Failover`.
    #[arg(long, value_name = "TEXT", value_delimiter = ',', conflicts_with = "soak")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) only: Vec<String>,
    /// Determines the messages and the faults.
    #[arg(long, default_value_t = 1)]
    pub(super) seed: u64,
    /// Run three nodes, and make each of the other faults a kill of the leader.
    #[arg(long, conflicts_with = "url")]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) cluster: bool,
    /// Keep 20,000 messages waiting for this long, such as `20m`, and check that no process leaks
    /// resources.
    #[arg(long, value_parser = humantime::parse_duration)]
    #[serde(skip)]
    pub(super) soak: Option<Duration>,
    /// Use this broker, and inject no faults into it. Every name that the drill creates there
    /// starts with `surebus-drill`.
    #[arg(long, env = "SUREBUS_DRILL_URL", hide_env_values = true)]
    #[serde(skip)]
    pub(super) url: Option<String>,
    /// The failover timeout (session timeout or lock duration) of the broker at --url. A stall may
    /// last this long plus 30 seconds.
    #[arg(long = "patience", value_name = "DURATION", default_value = "6s", requires = "url")]
    #[arg(value_parser = humantime::parse_duration)]
    #[serde(skip)]
    pub(super) failover_timeout: Duration,
    /// Inject a bug into the transport, to check that the drill detects it.
    #[arg(long = "sabotage", value_name = "SABOTAGE")]
    #[serde(rename = "sabotage", skip_serializing_if = "Option::is_none")]
    pub(super) injected_bug: Option<InjectedBug>,
}

impl Options {
    pub(super) fn plan(&self) -> Plan {
        Plan { seed: self.seed, sender_count: SENDER_COUNT }
    }
}
