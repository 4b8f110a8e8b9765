//! Compares a broker with a topology, and reports how to fix each difference.

use std::collections::{BTreeMap, BTreeSet};

use super::operator::{EndpointStatus, Operator};
use crate::{
    error::{Error, ErrorKind, TransportError},
    message::Name,
    observe::{Finding, Severity},
    transport::{EndpointSpec, Topology},
};

type FindingText = (Severity, String);

impl Operator<'_> {
    /// Checks each part of `topology` on the broker, and changes nothing. It fails only if the
    /// broker is unreachable.
    ///
    /// An endpoint that is not [`consumed`](EndpointSpec::consumed) may have any settings, and more
    /// subscriptions than are named.
    pub async fn diagnose(&self, topology: &Topology) -> Result<Vec<Finding>, Error> {
        let mut findings = Vec::new();
        let subscribed = Topology::from_endpoints(topology.endpoints.clone()).topics;
        for topic in topology.topics.difference(&subscribed) {
            let single_topic = Topology { topics: [topic.clone()].into(), ..Topology::default() };
            let (severity, text) = match self.check(&single_topic).await {
                Ok(()) => (Severity::Ok, "the topic exists".into()),
                Err(error) => describe_error(error)?,
            };
            findings.push(Finding::new(severity, topic.as_str(), text));
        }
        for spec in &topology.endpoints {
            let texts = match self.check_endpoint(spec).await {
                Ok(Ok(status)) => check_status(spec, &status),
                Ok(Err(unknown)) => vec![(Severity::Problem, unknown.to_string())],
                Err(error) => vec![describe_error(error)?],
            };
            let to_finding = |(severity, text)| Finding::new(severity, spec.name.as_str(), text);
            findings.extend(texts.into_iter().map(to_finding));
        }
        Ok(findings)
    }

    /// The inner error means that the broker is reachable, but cannot count the endpoint's
    /// messages.
    async fn check_endpoint(
        &self,
        spec: &EndpointSpec,
    ) -> Result<Result<EndpointStatus, TransportError>, Error> {
        self.check(&Topology::from_endpoints(vec![spec.clone()])).await?;
        match self.status(spec.name.as_str()).await {
            Err(Error::Transport(error)) if error.kind() == ErrorKind::Unknown => Ok(Err(error)),
            status => status.map(Ok),
        }
    }
}

fn describe_error(error: Error) -> Result<FindingText, Error> {
    let advice = match &error {
        _ if error.is_outage() => return Err(error),
        Error::Transport(cause) if cause.kind() == ErrorKind::Missing => {
            "; check the name and the URL, and then provision the topology or start its application"
        }
        _ => "",
    };
    Ok((Severity::Problem, format!("{error}{advice}")))
}

fn check_status(spec: &EndpointSpec, status: &EndpointStatus) -> Vec<FindingText> {
    let mut texts = check_subscriptions(spec, status.subscriptions.as_ref());
    texts.extend(status.problems.iter().map(|text| (Severity::Problem, text.clone())));
    texts.extend(status.warnings.iter().map(|text| (Severity::Warning, text.clone())));
    let EndpointStatus { waiting, delayed, errors, skipped, .. } = *status;
    let pending_count = waiting + delayed;
    let warnings = [
        (pending_count > 0 && status.consumers == Some(0)).then(|| {
            format!("nothing consumes it, and {pending_count} messages wait; start its application")
        }),
        (errors > 0).then(|| format!("{errors} messages have failed; list its errors")),
        (skipped > 0).then(|| format!("{skipped} messages found no handler; list what it skipped")),
        status.hidden.then(|| {
            "a browse, a replay or a purge is running, so parked messages are not counted"
                .to_owned()
        }),
    ];
    texts.extend(warnings.into_iter().flatten().map(|text| (Severity::Warning, text)));
    if texts.iter().all(|(severity, _)| *severity < Severity::Problem) {
        texts.insert(0, (Severity::Ok, "the endpoint exists, with all its parts".into()));
    }
    texts
}

fn check_subscriptions(
    spec: &EndpointSpec,
    actual: Option<&BTreeMap<String, u64>>,
) -> Vec<FindingText> {
    let attached = spec.attached.iter().map(String::as_str);
    let expected: BTreeSet<_> = spec.topics.iter().map(Name::as_str).chain(attached).collect();
    let Some(actual) = actual else {
        let text = "the broker does not show its subscriptions to this account, so they are not \
                    checked; provision the topology to be sure of them";
        return Vec::from_iter((!expected.is_empty()).then(|| (Severity::Warning, text.into())));
    };
    let actual: BTreeSet<_> = actual.keys().map(String::as_str).collect();
    let missing = expected.difference(&actual).map(|topic| {
        let text = format!("the endpoint does not subscribe to `{topic}`, and misses its messages");
        (Severity::Problem, format!("{text}; provision the topology"))
    });
    let extra = actual.difference(&expected).filter(|_| spec.consumed).map(|topic| {
        let text =
            format!("the endpoint subscribes to `{topic}`, which the topology does not name");
        (Severity::Warning, format!("{text}; unsubscribe it, unless another version needs that"))
    });
    missing.chain(extra).collect()
}
