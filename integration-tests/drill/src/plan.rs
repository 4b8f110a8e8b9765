//! The kind and the expected work of each message, which every process derives from the seed.

use serde::{Deserialize, Serialize};

/// The messages of one run.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Plan {
    /// Determines the kind of each message.
    pub seed: u64,
    /// Message `number` belongs to sender `number % sender_count`. Each sender sends one message at
    /// a time, and has its own ordering keys.
    pub sender_count: u64,
}

/// How a message is sent, and how its handlers behave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Succeeds immediately.
    Plain,
    /// Its handler runs long enough for a kill to interrupt it.
    Slow,
    /// Fails its first attempt.
    Retried,
    /// Fails every attempt of its first delivery.
    Redelivered,
    /// Sent with a delay.
    Scheduled,
    /// Its handler sends, in an attempt that fails and in one that succeeds.
    Chained,
    /// Published to two endpoints. One has two handlers for it, and one of those is flaky.
    Published,
    /// Published to a topic with one subscriber, which a fault can delete.
    Alert,
    /// Published to that topic through the outbox.
    OutboxedAlert,
    /// Sent to the ordered endpoint.
    Keyed,
    /// Sent through the outbox, after a transaction that is rolled back.
    Outboxed,
    /// Sent through the outbox to the ordered endpoint.
    OutboxedKeyed,
    /// Sent twice, to a handler that writes and sends in the inbox's transaction.
    Transactional,
    /// Sent to a handler that holds a lease in the inbox.
    Leased,
    /// Poison: fails permanently.
    Rejected,
    /// Poison: fails until its retries and redeliveries are exhausted.
    AlwaysFails,
    /// Poison: does not decode.
    Undecodable,
    /// Poison: has a type with no handler.
    UnknownType,
}

/// One unit of work that a handler must complete for a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ExpectedWork {
    /// Handle the message, or for a poison message fail its last attempt.
    Primary,
    /// Handle it as the second handler of the same endpoint.
    Sibling,
    /// Handle it as the second subscriber.
    Audit,
    /// Handle the message that its handler sent.
    FollowUp,
}

/// The probability of each kind, in thousandths.
const KIND_WEIGHTS: [(Kind, u32); 18] = [
    (Kind::Plain, 305),
    (Kind::Slow, 60),
    (Kind::Retried, 40),
    (Kind::Redelivered, 20),
    (Kind::Scheduled, 30),
    (Kind::Chained, 50),
    (Kind::Published, 50),
    (Kind::Alert, 40),
    (Kind::OutboxedAlert, 40),
    (Kind::Keyed, 180),
    (Kind::Outboxed, 30),
    (Kind::OutboxedKeyed, 60),
    (Kind::Transactional, 50),
    (Kind::Leased, 25),
    (Kind::Rejected, 5),
    (Kind::AlwaysFails, 5),
    (Kind::Undecodable, 5),
    (Kind::UnknownType, 5),
];

impl Plan {
    /// Whether message `number`, whatever its kind, goes through the claim check.
    pub(crate) fn is_large(self, number: u64) -> bool {
        number % 47 == self.seed % 47
    }

    /// The kind of message `number`.
    pub fn kind(self, number: u64) -> Kind {
        let mut rng = fastrand::Rng::with_seed(self.seed.rotate_left(32) ^ number);
        let (random_value, mut cumulative_weight) = (rng.u32(..1000), 0);
        let selected = KIND_WEIGHTS.into_iter().find(|(_, weight)| {
            cumulative_weight += weight;
            random_value < cumulative_weight
        });
        selected.map_or(Kind::Plain, |(kind, _)| kind)
    }
}

impl Kind {
    /// The work that handlers must complete for a message of this kind.
    pub fn expected_work(self) -> &'static [ExpectedWork] {
        match self {
            Self::Chained | Self::Transactional => &[ExpectedWork::Primary, ExpectedWork::FollowUp],
            Self::Published => &[ExpectedWork::Primary, ExpectedWork::Sibling, ExpectedWork::Audit],
            Self::Undecodable | Self::UnknownType => &[],
            _ => &[ExpectedWork::Primary],
        }
    }

    /// Whether a message of this kind must be parked.
    pub fn is_poison(self) -> bool {
        matches!(self, Self::Rejected | Self::AlwaysFails | Self::Undecodable | Self::UnknownType)
    }

    pub(crate) fn is_ordered(self) -> bool {
        matches!(self, Self::Keyed | Self::OutboxedKeyed)
    }
}
