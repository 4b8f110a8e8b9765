//! Derives the rounds of a drill from its seed.

use fastrand::Rng;

use super::{options::Options, worker::Role};
use crate::{Error, servers::BrokerKind};

/// The maximum number of messages in one round, which also bounds the backlog.
pub(super) const MAX_ROUND_MESSAGES: u64 = 2000;

/// A fault other than SIGKILL of a worker. `--only` matches the `Debug` output, so the variant
/// names are part of the command line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    /// SIGSTOP, for longer than any lock or lease.
    Freeze(Role),
    /// SIGTERM.
    Terminate(Role),
    KillBroker,
    /// The leader node stays down until the round is settled on the other nodes.
    KillLeader,
    KillDatabase,
    /// A streaming standby that lags is promoted, and takes the address of the killed primary.
    DatabaseFailover,
    /// The open database connections forward nothing from now on, and new ones work.
    SilenceDatabase,
    /// An operator deletes the only binding or subscription of a topic.
    DeleteSubscription,
    /// An operator deletes an exchange or a topic, with its subscription.
    DeleteTopic,
    /// A memory alarm, or throttling.
    PushBack,
    /// Service Bus discards its locks, and detaches every link.
    ForgetClients,
    /// The proxies close their connections.
    Cut,
    /// The proxies add 500 ms of latency.
    Delay,
    /// Half-open connections: the broker's end is closed, and its clients receive nothing more.
    Strand,
    /// The network forwards nothing for a time. The buffered data then arrives, or with `then_cut`
    /// is lost with its connection.
    BlackHole {
        then_cut: bool,
    },
}

impl Fault {
    /// A process that starts during a deletion cannot know that the topic had a subscriber.
    fn can_overlap_kills(self) -> bool {
        !matches!(self, Self::DeleteSubscription | Self::DeleteTopic)
    }
}

/// Faults that overlap. The next round starts only when all messages of this one are settled, so
/// each stall is attributed to one round and no later fault can end it.
#[derive(Debug, Default)]
pub(super) struct Round {
    pub(super) kills: Vec<Role>,
    pub(super) fault: Option<Fault>,
}

pub(super) fn plan_rounds(options: &Options, rng: &mut Rng) -> Result<Vec<Round>, Error> {
    let mut fault_kinds = list_faults(options);
    if !options.only.is_empty() {
        let known_faults = format!("{fault_kinds:?}");
        fault_kinds
            .retain(|fault| options.only.iter().any(|text| format!("{fault:?}").contains(text)));
        if fault_kinds.is_empty() {
            return Err(format!("--only {:?} matches none of {known_faults}", options.only).into());
        }
    }
    rng.shuffle(&mut fault_kinds);
    let default_count = (options.kills / 2).max(options.kills.min(fault_kinds.len()));
    let faults = if options.all_faults {
        fault_kinds.len()
    } else {
        options.faults.unwrap_or(default_count)
    };
    let round = |fault: &Fault| Round { fault: Some(*fault), ..Round::default() };
    let mut rounds: Vec<_> = fault_kinds.iter().cycle().take(faults).map(round).collect();
    for kill in 0..options.kills {
        let role = match kill % 8 {
            3 => Role::Producer,
            6 => Role::Relay,
            _ => Role::Consumer,
        };
        let shared_round = rng.choice(0..rounds.len()).filter(|index| {
            let round = &rounds[*index];
            round.kills.len() < 2 && round.fault.is_none_or(Fault::can_overlap_kills)
        });
        match shared_round.filter(|_| rng.u8(..3) > 0) {
            Some(index) => rounds[index].kills.push(role),
            None => rounds.push(Round { kills: vec![role], fault: None }),
        }
    }
    rounds.resize_with(
        rounds.len().max(options.messages.div_ceil(MAX_ROUND_MESSAGES) as usize),
        Round::default,
    );
    rng.shuffle(&mut rounds);
    // RabbitMQ can lose a newly created queue in a kill, so the first round has no faults.
    rounds.insert(0, Round::default());
    Ok(rounds)
}

fn list_faults(options: &Options) -> Vec<Fault> {
    if options.cluster {
        return vec![Fault::KillLeader];
    }
    let mut fault_kinds = vec![
        Fault::Freeze(Role::Consumer),
        Fault::Freeze(Role::Relay),
        Fault::Terminate(Role::Consumer),
        Fault::KillDatabase,
        Fault::DatabaseFailover,
        Fault::SilenceDatabase,
        Fault::Cut,
        Fault::Delay,
        Fault::BlackHole { then_cut: true },
        Fault::BlackHole { then_cut: false },
    ];
    fault_kinds.extend(options.url.is_none().then_some(Fault::Strand));
    fault_kinds.extend(match options.transport {
        _ if options.url.is_some() => &[][..],
        BrokerKind::Rabbitmq => &[Fault::KillBroker, Fault::PushBack],
        BrokerKind::Kafka => &[Fault::KillBroker, Fault::Terminate(Role::Relay)],
        BrokerKind::Asb => &[Fault::KillBroker, Fault::PushBack, Fault::ForgetClients],
    });
    if options.url.is_none() && options.transport != BrokerKind::Kafka {
        fault_kinds.extend([Fault::DeleteSubscription, Fault::DeleteTopic]);
    }
    fault_kinds
}
