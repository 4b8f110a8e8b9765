//! The topics, which in shove are types.

use harness::{Order, REDELIVERY_DELAY};
use shove::{
    SequenceFailure, SequencedTopic, TopologyBuilder, define_sequenced_topic, define_topic,
};

/// The prefix of every name.
pub const PREFIX: &str = "bench-shove";

define_topic!(pub First, Order, named("first").hold_queue(REDELIVERY_DELAY).dlq().build());
define_topic!(pub Second, Order, named("second").build());
define_topic!(pub Third, Order, named("third").build());
define_topic!(pub Broadcast, Order, named("broadcast").broadcast().build());
define_sequenced_topic!(
    pub Keyed,
    Order,
    Order::key,
    named("keyed")
        .sequenced(SequenceFailure::FailAll)
        .routing_shards(4)
        .hold_queue(REDELIVERY_DELAY)
        .dlq()
        .build()
);

fn named(name: &str) -> TopologyBuilder {
    TopologyBuilder::new(format!("{PREFIX}-{name}"))
}
