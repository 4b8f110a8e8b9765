//! The broker under test, and the faults that can be injected into it.

use std::{path::Path, thread};

use asb_standin::{Config, Rights, StandIn};
use clap::ValueEnum;
use serde::Serialize;
use test_kit::proxy::Proxy;

use super::{
    native::NativeServer,
    network::{ZONE_COUNT, start_proxies},
};
use crate::{Error, timeouts::FAILOVER_TIMEOUT, workload::WORK};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum BrokerKind {
    Rabbitmq,
    Kafka,
    Asb,
}

pub(crate) enum Broker {
    RabbitMq(Vec<NativeServer>),
    Kafka(Vec<NativeServer>),
    /// The stand-in keeps messages in memory, so it runs in this process and is never killed.
    ServiceBus(StandIn, Box<[Proxy; ZONE_COUNT]>),
    /// The URL of the user's broker, into which no fault is injected.
    External(String),
}

impl Broker {
    pub(crate) fn start(
        target: BrokerKind,
        node_count: usize,
        directory: &Path,
    ) -> Result<Self, Error> {
        let broker = match target {
            BrokerKind::Rabbitmq => Self::RabbitMq(NativeServer::rabbitmq(directory, node_count)?),
            BrokerKind::Kafka => Self::Kafka(NativeServer::kafka(directory, node_count)?),
            BrokerKind::Asb => {
                let server = StandIn::start(Config::default())?;
                server.keep_orphaned_locks(true);
                let proxies = start_proxies(server.ports().amqp);
                Self::ServiceBus(server, Box::new(proxies))
            }
        };
        // No node of a cluster is ready before a majority runs.
        thread::scope(|scope| {
            let starts = broker.nodes().iter().map(|node| scope.spawn(|| node.start()));
            let starts: Vec<_> = starts.collect();
            starts
                .into_iter()
                .try_for_each(|start| start.join().expect("starting a node does not panic"))
        })?;
        broker.wait_for_all_nodes()?;
        Ok(broker)
    }

    /// The URL for the workers in `zone`. Its settings make the broker disconnect an unresponsive
    /// client after about [`FAILOVER_TIMEOUT`].
    pub(crate) fn url(&self, zone: usize) -> String {
        let host = |proxy: &&Proxy| format!("127.0.0.1:{}", proxy.port());
        let mut hosts: Vec<_> = self.proxies(zone).iter().map(host).collect();
        hosts.rotate_left(zone.min(self.nodes().len()));
        let (hosts, seconds) = (hosts.join(","), FAILOVER_TIMEOUT.as_secs());
        match self {
            Self::RabbitMq(_) => format!("amqp://{hosts}?heartbeat={}s", seconds / 2),
            Self::Kafka(_) => {
                format!(
                    "kafka://{hosts}?partitions=4&session.timeout.ms={seconds}000&socket.timeout.ms={seconds}000"
                )
            }
            Self::ServiceBus(server, _) => {
                let direct = format!("sb://127.0.0.1:{}", server.ports().amqp);
                let url = server.connection_string(Rights::MANAGE);
                let url = url.replace(&direct, &format!("sb://{hosts}"));
                format!("{url};LockDuration={seconds}s;IdleTimeout={seconds}s")
            }
            Self::External(url) => url.clone(),
        }
    }

    pub(crate) fn proxies(&self, zone: usize) -> Vec<&Proxy> {
        match self {
            Self::ServiceBus(_, proxies) => vec![&proxies[zone]],
            _ => self.nodes().iter().map(|node| &node.proxies[zone]).collect(),
        }
    }

    /// Returns the index of the node that leads the busiest queue, or its first partition.
    pub(crate) fn find_leader(&self) -> Result<usize, Error> {
        let (output, prefix) = match self {
            Self::RabbitMq(nodes) if nodes.len() > 1 => {
                let queues = nodes[0].run_tool(&["list_queues", "name", "leader"])?;
                (queues, format!("{WORK}\tn"))
            }
            Self::Kafka(nodes) if nodes.len() > 1 => {
                (describe_topics(&nodes[0], &format!("--topic={WORK}"))?, "Leader: ".into())
            }
            _ => return Ok(0),
        };
        let digit = output.split_once(&prefix).and_then(|(_, after)| after.get(..1)?.parse().ok());
        digit.ok_or_else(|| format!("no leader of {WORK} is named in:\n{output}").into())
    }

    /// Kills a node. The stand-in simulates a failover: it drops connections and locks, and keeps
    /// messages.
    pub(crate) fn kill(&self, node: usize) -> Result<(), Error> {
        let Self::ServiceBus(server, proxies) = self else { return self.nodes()[node].kill() };
        proxies.iter().for_each(|proxy| proxy.refuse_connections(true));
        server.drop_connections();
        server.discard_locks();
        Ok(())
    }

    pub(crate) fn restart(&self, node: usize) -> Result<(), Error> {
        let Self::ServiceBus(_, proxies) = self else {
            self.nodes()[node].start()?;
            return self.wait_for_all_nodes();
        };
        proxies.iter().for_each(|proxy| proxy.refuse_connections(false));
        Ok(())
    }

    /// Sets or clears RabbitMQ's memory alarm, or Service Bus's throttling.
    pub(crate) fn set_backpressure(&self, enabled: bool) -> Result<(), Error> {
        if let Self::ServiceBus(server, _) = self {
            server.throttle(if enabled { usize::MAX } else { 0 });
            return Ok(());
        }
        let watermark = if enabled { "0.000001" } else { "0.6" };
        self.nodes()[0].run_tool(&["set_vm_memory_high_watermark", watermark]).map(drop)
    }

    /// On Service Bus, discards all locks without notifying clients, and then detaches every link.
    pub(crate) fn discard_locks_and_detach(&self) {
        if let Self::ServiceBus(server, _) = self {
            server.discard_locks();
            server.detach_links();
        }
    }

    fn nodes(&self) -> &[NativeServer] {
        match self {
            Self::RabbitMq(nodes) | Self::Kafka(nodes) => nodes,
            Self::ServiceBus(..) | Self::External(_) => &[],
        }
    }

    /// A cluster survives the loss of one node only while the other two are up to date.
    fn wait_for_all_nodes(&self) -> Result<(), Error> {
        match self {
            Self::RabbitMq(nodes) if nodes.len() > 1 => {
                nodes[0].run_tool(&["await_online_nodes", &nodes.len().to_string()]).map(drop)
            }
            Self::Kafka(nodes) if nodes.len() > 1 => {
                for _ in 0..30 {
                    if describe_topics(&nodes[0], "--under-replicated-partitions")?.is_empty() {
                        return Ok(());
                    }
                }
                Err("Kafka has under-replicated partitions after 30 checks".into())
            }
            _ => Ok(()),
        }
    }
}

fn describe_topics(node: &NativeServer, filter: &str) -> Result<String, Error> {
    let server = format!("--bootstrap-server=127.0.0.1:{}", node.port);
    node.run_tool(&["org.apache.kafka.tools.TopicCommand", &server, "--describe", filter])
}
