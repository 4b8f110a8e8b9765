use std::{collections::HashMap, sync::Arc};

use tokio::sync::Semaphore;

use crate::store::StoreId;

/// Bounds the open transactions of each store of a bus. All inboxes in one store share its limit.
#[derive(Default)]
pub(crate) struct TransactionLimits(HashMap<StoreId, Arc<Semaphore>>);

impl TransactionLimits {
    pub(crate) fn get_or_create(
        &mut self,
        store: StoreId,
        max_transactions: usize,
    ) -> Arc<Semaphore> {
        let permit_count = max_transactions.clamp(1, Semaphore::MAX_PERMITS);
        Arc::clone(self.0.entry(store).or_insert_with(|| Arc::new(Semaphore::new(permit_count))))
    }
}
