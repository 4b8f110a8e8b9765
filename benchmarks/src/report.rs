//! Summarizes samples as comparisons, in text or JSON.

use std::fmt;

use harness::Sample;
use serde::Serialize;

use crate::cases::Candidate;

#[derive(Serialize)]
pub struct Comparison {
    pub case: String,
    pub peer: &'static str,
    #[serde(rename = "ours")]
    pub surebus_value: f64,
    #[serde(rename = "theirs")]
    pub peer_value: f64,
    unit: &'static str,
    /// Above 1 means that surebus is better.
    ratio: f64,
    /// Whether the difference is within the spread of either candidate's samples.
    tie: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<&'static str>,
    #[serde(rename = "ours_detail")]
    surebus_detail: Detail,
    #[serde(rename = "theirs_detail")]
    peer_detail: Detail,
}

#[derive(Serialize)]
struct Detail {
    /// The range of the samples, divided by their median.
    spread: f64,
    cpu_us_per_message: f64,
    peak_mib: f64,
}

type Metric = fn(&Sample) -> f64;

impl Comparison {
    /// Returns one comparison for a throughput, or two (p50 and p99) for a latency.
    pub fn from_samples(
        case: &str,
        peer: &Candidate,
        surebus_samples: &[Sample],
        peer_samples: &[Sample],
    ) -> Vec<Self> {
        let compare = |suffix, unit, metric: Metric| {
            let (surebus_detail, peer_detail) =
                (Detail::new(surebus_samples, metric), Detail::new(peer_samples, metric));
            let (surebus_value, peer_value) =
                (median(surebus_samples, metric), median(peer_samples, metric));
            let noise =
                (surebus_detail.spread * surebus_value).max(peer_detail.spread * peer_value);
            Self {
                case: format!("{case}{suffix}"),
                peer: peer.name,
                surebus_value,
                peer_value,
                unit,
                ratio: if unit == "µs" {
                    peer_value / surebus_value
                } else {
                    surebus_value / peer_value
                },
                tie: (surebus_value - peer_value).abs() <= noise,
                note: peer.note,
                surebus_detail,
                peer_detail,
            }
        };
        if surebus_samples[0].p99.is_none() {
            return vec![compare("", "msg/s", |sample| sample.value)];
        }
        vec![
            compare("-p50", "µs", |sample| sample.value),
            compare("-p99", "µs", |sample| sample.p99.unwrap_or(f64::NAN)),
        ]
    }
}

impl Detail {
    fn new(samples: &[Sample], metric: Metric) -> Self {
        let values = samples.iter().map(metric);
        let range = values.clone().fold(f64::MIN, f64::max) - values.fold(f64::MAX, f64::min);
        Self {
            spread: range / median(samples, metric),
            cpu_us_per_message: median(samples, |sample| sample.cpu_us_per_message),
            peak_mib: median(samples, |sample| sample.peak_mib),
        }
    }
}

fn median(samples: &[Sample], metric: Metric) -> f64 {
    let mut values: Vec<_> = samples.iter().map(metric).collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            case,
            peer,
            surebus_value,
            peer_value,
            unit,
            ratio,
            surebus_detail,
            peer_detail,
            ..
        } = self;
        write!(f, "{case}: {ratio:.2}{}", if self.tie { " (a tie)" } else { "" })?;
        write!(f, " | surebus {surebus_value:.0} {unit} {surebus_detail}")?;
        write!(f, " | {peer} {peer_value:.0} {unit} {peer_detail}")?;
        self.note.map_or(Ok(()), |note| write!(f, " | {note}"))
    }
}

impl fmt::Display for Detail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { spread, cpu_us_per_message, peak_mib } = self;
        write!(
            f,
            "(spread {:.0}%, {cpu_us_per_message:.1} µs CPU, {peak_mib:.0} MiB)",
            spread * 100.0
        )
    }
}
