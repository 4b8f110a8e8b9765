//! Tracks the delivery tags of one channel, and computes the fewest frames that settle them. It
//! does no I/O.

use std::collections::BTreeSet;

use surebus_core::transport::Confirmer;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum AckKind {
    Ack,
    Requeue,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AckFrame {
    pub(crate) kind: AckKind,
    pub(crate) tag: u64,
    pub(crate) multiple: bool,
}

#[derive(Default)]
pub(crate) struct AckState {
    unsettled: BTreeSet<u64>,
    settled: Vec<(u64, AckKind)>,
    /// Released tags whose requeue is postponed, so that a scan can requeue them in order.
    deferred_requeues: BTreeSet<u64>,
    /// Settlements above an unfinished tag. They wait for one more flush, so that they may share a
    /// frame with it.
    deferred_acks: Vec<(u64, AckKind)>,
    /// The number of buffered settlements that triggers a flush without waiting.
    pub(crate) flush_threshold: usize,
    /// The highest tag up to which every delivery has been registered.
    max_contiguous_tag: u64,
    /// The registered tags above `max_contiguous_tag`. They occur when a channel has two sources of
    /// deliveries.
    out_of_order_tags: BTreeSet<u64>,
    /// The callers that wait until the broker has received the acknowledgement of a tag.
    watchers: Vec<(u64, Confirmer)>,
}

impl AckState {
    pub(crate) fn register(&mut self, tag: u64) {
        self.unsettled.insert(tag);
        if tag != self.max_contiguous_tag + 1 {
            self.out_of_order_tags.insert(tag);
            return;
        }
        self.max_contiguous_tag = tag;
        while self.out_of_order_tags.remove(&(self.max_contiguous_tag + 1)) {
            self.max_contiguous_tag += 1;
        }
    }

    /// Buffers the settlement of `tag`. Returns the number of settlements since the last flush.
    pub(crate) fn settle(&mut self, tag: u64, kind: AckKind) -> usize {
        self.unsettled.remove(&tag);
        self.settled.push((tag, kind));
        self.settled.len()
    }

    pub(crate) fn add_watcher(&mut self, tag: u64, watcher: Confirmer) {
        self.watchers.push((tag, watcher));
    }

    /// The highest registered tag.
    pub(crate) fn last_tag(&self) -> u64 {
        self.out_of_order_tags.last().copied().unwrap_or(self.max_contiguous_tag)
    }

    pub(crate) fn has_deferred_acks(&self) -> bool {
        !self.deferred_acks.is_empty()
    }

    pub(crate) fn deferred_requeue_count(&self) -> usize {
        self.deferred_requeues.len()
    }

    /// Removes and returns the watchers whose tags have been taken as frames.
    pub(crate) fn take_sent_watchers(&mut self) -> Vec<Confirmer> {
        let is_unsent = |tag: &u64| {
            let mut buffered = self.settled.iter().chain(&self.deferred_acks);
            self.unsettled.contains(tag) || buffered.any(|(other, _)| other == tag)
        };
        self.watchers
            .extract_if(.., |(tag, _)| !is_unsent(tag))
            .map(|(_, watcher)| watcher)
            .collect()
    }

    /// Defers every requeue except those up to and including `tag`, and returns the number of
    /// those.
    pub(crate) fn defer_requeues_after(&mut self, tag: u64) -> usize {
        self.defer_requeues();
        let later_tags = self.deferred_requeues.split_off(&(tag + 1));
        let due_tags = std::mem::replace(&mut self.deferred_requeues, later_tags);
        let due_count = due_tags.len();
        self.settled.extend(due_tags.into_iter().map(|tag| (tag, AckKind::Requeue)));
        due_count
    }

    pub(crate) fn defer_requeues(&mut self) {
        let requeues = self.settled.extract_if(.., |(_, kind)| *kind == AckKind::Requeue);
        self.deferred_requeues.extend(requeues.map(|(tag, _)| tag));
    }

    /// The lowest tag that is unsettled, not yet registered, or has a deferred requeue. A frame
    /// with `multiple` settles every tag up to its own, so it may be used only below this tag.
    fn first_unfinished_tag(&self) -> u64 {
        let unfinished =
            [self.unsettled.first(), self.deferred_requeues.first()].into_iter().flatten();
        unfinished.copied().fold(self.max_contiguous_tag + 1, u64::min)
    }

    /// Like `take_all_frames`, but defers new settlements above an unfinished tag by one flush.
    /// Workers finish slightly out of order, and a frame for each would cost more than the delay.
    /// No `multiple` frame of this flush covers a deferred tag, since those are above
    /// `first_unfinished_tag`.
    pub(crate) fn take_ready_frames(&mut self) -> Vec<AckFrame> {
        let first_unfinished_tag = self.first_unfinished_tag();
        let out_of_order =
            self.settled.extract_if(.., |(tag, _)| *tag >= first_unfinished_tag).collect();
        let frames = self.take_all_frames();
        self.deferred_acks = out_of_order;
        frames
    }

    pub(crate) fn take_all_frames(&mut self) -> Vec<AckFrame> {
        let first_unfinished_tag = self.first_unfinished_tag();
        self.settled.append(&mut self.deferred_acks);
        self.settled.sort_unstable();
        let mut frames: Vec<AckFrame> = Vec::new();
        for (tag, kind) in self.settled.drain(..) {
            let multiple = tag < first_unfinished_tag;
            match frames.last_mut() {
                Some(previous) if multiple && previous.kind == kind => previous.tag = tag,
                _ => frames.push(AckFrame { kind, tag, multiple }),
            }
        }
        frames
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_proptest_config())]

        /// Each tag occurs twice in `order`: it is registered the first time, and settled the
        /// second.
        #[test]
        fn frames_settle_exactly_the_settled_tags_with_their_kind(
            order in Just((1..=40u64).chain(1..=40).collect::<Vec<_>>()).prop_shuffle(),
            choices in proptest::collection::vec(any::<(bool, bool, bool)>(), 80),
        ) {
            let mut state = AckState::default();
            let mut unacked: BTreeSet<u64> = (1..=40).collect();
            let (mut requested, mut sent) = (BTreeMap::new(), BTreeMap::new());
            for (tag, (ack, flush, defer)) in order.into_iter().zip(choices) {
                if state.unsettled.contains(&tag) {
                    let kind = if ack { AckKind::Ack } else { AckKind::Requeue };
                    state.settle(tag, kind);
                    requested.insert(tag, kind);
                } else {
                    state.register(tag);
                }
                if flush {
                    let frames =
                        if defer { state.take_ready_frames() } else { state.take_all_frames() };
                    for frame in frames {
                        prop_assert!(unacked.contains(&frame.tag));
                        let covers = |tag: &u64| *tag == frame.tag || (frame.multiple && *tag < frame.tag);
                        sent.extend(unacked.extract_if(.., covers).map(|tag| (tag, frame.kind)));
                    }
                    let mut expected = requested.clone();
                    expected.retain(|tag, kind| !state.deferred_acks.contains(&(*tag, *kind)));
                    prop_assert_eq!(&sent, &expected);
                }
            }
        }
    }

    #[test]
    fn a_settled_prefix_is_acknowledged_with_one_frame() {
        let mut state = AckState::default();
        (1..=100).for_each(|tag| state.register(tag));
        for tag in (1..=99).rev() {
            state.settle(tag, AckKind::Ack);
        }
        assert_eq!(
            state.take_all_frames(),
            [AckFrame { kind: AckKind::Ack, tag: 99, multiple: true }]
        );
    }
}
