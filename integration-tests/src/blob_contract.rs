//! The contract tests of [`BlobStore`].

use std::time::{Duration, SystemTime};

use futures_util::{TryStreamExt, future::join_all};
use surebus::{
    MessageId,
    store::{BlobStore, Bytes},
};

use crate::with_timeout;

/// Generates a module with one test for each requirement of [`BlobStore`].
///
/// The arguments are the module's name and an expression that creates a store. The expression is
/// evaluated once for each test, and may `.await`. Attributes before the name apply to every test.
/// Each test uses its own key prefix, and deletes its blobs.
///
/// ```
/// surebus_integration_tests::blob_store_contract!(memory, surebus::store::MemoryBlobs::new());
/// # fn main() {}
/// ```
#[macro_export]
macro_rules! blob_store_contract {
    ($(#[$attribute:meta])* $name:ident, $store:expr $(,)?) => {
        mod $name {
            #[allow(unused_imports)]
            use super::*;

            $crate::blob_store_contract!(@tests [$(#[$attribute])*] $store;
                a_get_returns_the_last_put
                a_read_is_truncated_at_max_bytes
                a_missing_blob_is_none_and_can_be_deleted
                a_listing_has_every_blob_under_its_prefix_with_its_timestamp
                a_reader_never_sees_a_partial_put
            );
        }
    };
    (@tests $attributes:tt $store:expr; $($case:ident)*) => {
        $($crate::blob_store_contract!(@one $attributes $store; $case);)*
    };
    (@one [$($attribute:tt)*] $store:expr; $case:ident) => {
        #[test]
        $($attribute)*
        fn $case() {
            $crate::__blob_contract::run_case(async { $store }, $crate::__blob_contract::$case);
        }
    };
}

/// The maximum difference between the store's clock and the local clock.
const CLOCK_SKEW: Duration = Duration::from_secs(5 * 60);

/// A store, and a key prefix that only one test uses.
pub struct BlobFixture {
    store: Box<dyn BlobStore>,
    prefix: String,
}

impl BlobFixture {
    fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    async fn put(&self, name: &str, bytes: impl Into<Bytes>) {
        self.store.put(&self.key(name), bytes.into()).await.unwrap();
    }

    async fn get(&self, name: &str, max_bytes: usize) -> Option<Bytes> {
        self.store.get(&self.key(name), max_bytes).await.unwrap()
    }

    async fn list(&self, name: &str) -> Vec<String> {
        let entries = self.store.list(&self.key(name)).try_collect::<Vec<_>>().await.unwrap();
        let now = SystemTime::now();
        assert!(
            entries
                .iter()
                .all(|entry| (now - CLOCK_SKEW..now + CLOCK_SKEW).contains(&entry.stored_at))
        );
        let strip_prefix = |key: &str| {
            key.strip_prefix(&self.prefix).expect("a listed key starts with the prefix").to_owned()
        };
        let mut names = Vec::from_iter(entries.iter().map(|entry| strip_prefix(&entry.key)));
        names.sort();
        names
    }
}

/// Runs one case, and deletes what it stored.
pub fn run_case<S: BlobStore>(
    store: impl Future<Output = S>,
    case: impl AsyncFnOnce(&BlobFixture),
) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let prefix = format!("claim-checks/test-{}/", MessageId::fresh());
        let fixture = BlobFixture { store: Box::new(store.await), prefix };
        with_timeout("the case", case(&fixture)).await;
        for name in fixture.list("").await {
            fixture.store.delete(&fixture.key(&name)).await.unwrap();
        }
        assert_eq!(fixture.list("").await, [""; 0]);
    });
}

pub async fn a_get_returns_the_last_put(fixture: &BlobFixture) {
    let every_byte = Vec::from_iter(0..=255u8);
    for bytes in [every_byte.repeat(24 << 10), every_byte, Vec::new()] {
        fixture.put("a.bin", bytes.clone()).await;
        assert!(fixture.get("a.bin", usize::MAX).await.unwrap() == bytes, "{} bytes", bytes.len());
    }
}

pub async fn a_read_is_truncated_at_max_bytes(fixture: &BlobFixture) {
    let bytes = Bytes::from("0123456789".repeat(10_000));
    fixture.put("a.bin", bytes.clone()).await;
    for max_bytes in [1, 50_001, bytes.len(), bytes.len() + 1] {
        let expected = bytes.slice(..max_bytes.min(bytes.len()));
        assert!(
            fixture.get("a.bin", max_bytes).await.unwrap() == expected,
            "max_bytes = {max_bytes}"
        );
    }
}

pub async fn a_missing_blob_is_none_and_can_be_deleted(fixture: &BlobFixture) {
    assert_eq!(fixture.get("a.bin", 9).await, None);
    fixture.put("a.bin", "a").await;
    fixture.put("a.bin.b", "b").await;
    for _ in 0..2 {
        fixture.store.delete(&fixture.key("a.bin")).await.unwrap();
        assert_eq!(fixture.get("a.bin", 9).await, None);
    }
    assert_eq!(fixture.get("a.bin.b", 9).await.unwrap(), "b");
}

pub async fn a_listing_has_every_blob_under_its_prefix_with_its_timestamp(fixture: &BlobFixture) {
    let names = ["a.bin", "pins-other/c", "pins/a.due-1", "pins/deep/b"];
    join_all(names.map(|name| fixture.put(name, ""))).await;
    assert_eq!(fixture.list("").await, names);
    assert_eq!(fixture.list("pins/").await, names[2..]);
    assert_eq!(fixture.list("none/").await, [""; 0]);
}

pub async fn a_reader_never_sees_a_partial_put(fixture: &BlobFixture) {
    let bytes = Bytes::from(vec![7; 2 << 20]);
    let read = async {
        loop {
            match fixture.get("a.bin", usize::MAX).await {
                Some(actual) => break actual,
                None => tokio::task::yield_now().await,
            }
        }
    };
    let (actual, ()) = tokio::join!(read, fixture.put("a.bin", bytes.clone()));
    assert!(actual == bytes, "found {} bytes", actual.len());
}
