use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

/// How a transport provides a [`Capability`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Support {
    /// The broker implements it.
    Native,
    /// The library implements it from other broker features, with the same guarantee.
    Emulated,
    /// It is unavailable, and a configuration that needs it fails at start-up.
    #[default]
    Unsupported,
}

/// A feature that a transport may not support.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Capability {
    /// Messages survive a restart of the process and of the broker.
    Durability,
    /// A send resolves only when the broker has stored the message.
    ConfirmedSend,
    /// Failed messages are parked.
    DeadLettering,
    /// The delivery of a message to an endpoint can be delayed. Redelivery needs it.
    DelayedDelivery,
    /// A publish can be delayed.
    ScheduledPublish,
    /// A delayed message can be cancelled.
    CancelSchedule,
    /// Deliveries are counted across crashes. The crash guard needs it.
    DeliveryCounting,
    /// The messages of one key are handled in order.
    OrderingByKey,
    /// A sender can await a reply.
    Replies,
    /// An endpoint can consume an external topic, whose name need not be a valid `Name`.
    Attaching,
    /// An endpoint can consume an external queue or subscription.
    AttachingQueues,
    /// An external exchange can be bound and published to, with routing keys.
    Exchanges,
}

impl Capability {
    /// Every capability.
    pub const ALL: &[Self] = &[
        Self::Durability,
        Self::ConfirmedSend,
        Self::DeadLettering,
        Self::DelayedDelivery,
        Self::ScheduledPublish,
        Self::CancelSchedule,
        Self::DeliveryCounting,
        Self::OrderingByKey,
        Self::Replies,
        Self::Attaching,
        Self::AttachingQueues,
        Self::Exchanges,
    ];
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Durability => "durability",
            Self::ConfirmedSend => "confirmed send",
            Self::DeadLettering => "dead-lettering",
            Self::DelayedDelivery => "delayed delivery",
            Self::ScheduledPublish => "scheduled publish",
            Self::CancelSchedule => "cancelling a schedule",
            Self::DeliveryCounting => "delivery counting",
            Self::OrderingByKey => "ordering by key",
            Self::Replies => "replies",
            Self::Attaching => "attaching to an existing topic",
            Self::AttachingQueues => "attaching to an existing queue",
            Self::Exchanges => "exchanges with routing keys",
        })
    }
}

/// The features and limits of a transport, with its current configuration.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Capabilities {
    /// The transport's name, for error messages.
    pub transport: String,
    /// The `messaging.system` attribute of its spans, if that differs from `transport`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub messaging_system: Option<String>,
    /// See [`Capability::Durability`].
    pub durability: Support,
    /// See [`Capability::ConfirmedSend`].
    pub confirmed_send: Support,
    /// See [`Capability::DeadLettering`].
    pub dead_lettering: Support,
    /// See [`Capability::DelayedDelivery`]. `Native` means that the transport holds a message for
    /// any delay, and `Emulated` that it holds one only for [`Self::DELAY_TIERS`].
    pub delayed_delivery: Support,
    /// See [`Capability::ScheduledPublish`].
    pub scheduled_publish: Support,
    /// See [`Capability::CancelSchedule`].
    pub cancel_schedule: Support,
    /// See [`Capability::DeliveryCounting`].
    pub delivery_counting: Support,
    /// See [`Capability::OrderingByKey`].
    pub ordering_by_key: Support,
    /// See [`Capability::Replies`].
    pub replies: Support,
    /// See [`Capability::Attaching`].
    pub attaching: Support,
    /// See [`Capability::AttachingQueues`].
    pub attaching_queues: Support,
    /// See [`Capability::Exchanges`].
    pub exchanges: Support,
    /// The maximum sizes and durations.
    pub limits: Limits,
}

/// The limits of a transport. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Limits {
    /// The maximum size of a body.
    pub body_bytes: usize,
    /// The maximum total size of headers and properties. A new message may use all but 8 KiB, which is
    /// reserved for the headers that parking adds.
    pub header_bytes: usize,
    /// The maximum length of an id, type, correlation id, key or header name.
    pub property_bytes: usize,
    /// The maximum length of an endpoint's or a topic's name, excluding the library's suffixes.
    pub name_bytes: usize,
    /// The maximum hold duration: how long a delivery can stay unsettled before the broker requeues it.
    #[serde(with = "humantime_serde")]
    pub longest_hold: Option<Duration>,
}

impl Limits {
    /// These sizes, with properties of 255 bytes, names of 200 bytes and no maximum hold duration.
    pub fn new(body_bytes: usize, header_bytes: usize) -> Self {
        Self { body_bytes, header_bytes, property_bytes: 255, name_bytes: 200, longest_hold: None }
    }
}

impl Capabilities {
    /// The fixed delays that are combined into any other delay, where delayed delivery is emulated.
    pub const DELAY_TIERS: [Duration; 6] = [
        Duration::from_secs(1),
        Duration::from_secs(5),
        Duration::from_secs(30),
        Duration::from_secs(5 * 60),
        Duration::from_secs(60 * 60),
        Duration::from_secs(24 * 60 * 60),
    ];

    /// A transport with the name `transport` that supports nothing. Set the fields that it supports.
    pub fn new(transport: impl Into<String>, limits: Limits) -> Self {
        Self {
            transport: transport.into(),
            messaging_system: None,
            durability: Support::Unsupported,
            confirmed_send: Support::Unsupported,
            dead_lettering: Support::Unsupported,
            delayed_delivery: Support::Unsupported,
            scheduled_publish: Support::Unsupported,
            cancel_schedule: Support::Unsupported,
            delivery_counting: Support::Unsupported,
            ordering_by_key: Support::Unsupported,
            replies: Support::Unsupported,
            attaching: Support::Unsupported,
            attaching_queues: Support::Unsupported,
            exchanges: Support::Unsupported,
            limits,
        }
    }

    /// How the transport provides `capability`.
    pub fn support(&self, capability: Capability) -> Support {
        match capability {
            Capability::Durability => self.durability,
            Capability::ConfirmedSend => self.confirmed_send,
            Capability::DeadLettering => self.dead_lettering,
            Capability::DelayedDelivery => self.delayed_delivery,
            Capability::ScheduledPublish => self.scheduled_publish,
            Capability::CancelSchedule => self.cancel_schedule,
            Capability::DeliveryCounting => self.delivery_counting,
            Capability::OrderingByKey => self.ordering_by_key,
            Capability::Replies => self.replies,
            Capability::Attaching => self.attaching,
            Capability::AttachingQueues => self.attaching_queues,
            Capability::Exchanges => self.exchanges,
        }
    }

    /// Whether the transport supports `capability`, natively or by emulation.
    pub fn has(&self, capability: Capability) -> bool {
        self.support(capability) != Support::Unsupported
    }
}
