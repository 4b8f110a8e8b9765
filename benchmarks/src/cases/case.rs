//! A benchmark case, and the candidates that it compares.

use anyhow::Result;
use futures_util::{FutureExt, future::BoxFuture};
use harness::{Plan, Sample};

pub struct Case {
    pub name: String,
    /// surebus is at index 0.
    pub candidates: Vec<Candidate>,
    /// If set, this case sends at half the throughput of the named case's first peer.
    pub full_load_case_name: Option<String>,
}

pub struct Candidate {
    /// The name of its package.
    pub name: &'static str,
    /// How its guarantee or its work differs from that of surebus.
    pub note: Option<&'static str>,
    pub run: Runner,
}

pub enum Runner {
    InProcess(Box<dyn Fn() -> BoxFuture<'static, Result<Sample>>>),
    /// The program `peer-<name>`, with these arguments after the plan.
    Peer(Plan, &'static [&'static str]),
}

impl Case {
    pub(super) fn new<F>(name: impl Into<String>, surebus_sample: impl Fn() -> F + 'static) -> Self
    where
        F: Future<Output = Result<Sample>> + Send + 'static,
    {
        Self { name: name.into(), candidates: Vec::new(), full_load_case_name: None }
            .compare_with("surebus", surebus_sample)
    }

    pub(super) fn compare_with<F>(
        self,
        name: &'static str,
        sample: impl Fn() -> F + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Sample>> + Send + 'static,
    {
        self.with_candidate(name, Runner::InProcess(Box::new(move || sample().boxed())))
    }

    pub(super) fn with_candidate(mut self, name: &'static str, run: Runner) -> Self {
        self.candidates.push(Candidate { name, note: None, run });
        self
    }

    /// Sets the note of the last added candidate.
    pub(super) fn with_note(mut self, note: impl Into<Option<&'static str>>) -> Self {
        if let Some(candidate) = self.candidates.last_mut() {
            candidate.note = note.into();
        }
        self
    }
}
