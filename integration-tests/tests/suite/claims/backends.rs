//! The blob stores on local disk, S3 and Azure Blob.

use std::{path::PathBuf, sync::Arc, time::Duration};

use futures_util::TryStreamExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use surebus::{Flow, MemoryBlobs, prelude::*, store::BlobStore};
use surebus_claim_check::{Blobs, object_store::memory::InMemory};
use surebus_integration_tests::{blob_store_contract, wait_for_value, wait_until};
use surebus_transport_memory::Memory;

use crate::servers::{
    Proxy,
    blobs::{self, BUCKET, SECRET, Server},
};

blob_store_contract!(memory, MemoryBlobs::new());
blob_store_contract!(any_object_store, Blobs::new(InMemory::new()));
blob_store_contract!(disk, Blobs::local(temporary_directory()).unwrap());
blob_store_contract!(
    #[ignore = "needs SeaweedFS: run scripts/test"]
    s3,
    open_store(&blobs::get_s3_server().await.url())
);
blob_store_contract!(
    #[ignore = "needs Azurite: run scripts/test"]
    azure,
    open_store(&blobs::get_azure_server().await.url())
);

const KEY: &str = "claim-checks/a.bin";

#[derive(Clone, PartialEq, Serialize, Deserialize, Message)]
#[message(name = "scan")]
struct Scan(String);

fn temporary_directory() -> PathBuf {
    PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("claim-check")
}

fn open_store(url: &str) -> Blobs {
    Blobs::from_url(url).unwrap()
}

/// Sends and publishes a large message, and checks that both are handled after an outage that
/// `set_down` causes. The sent blob is then deleted on consumption, and the published one by a
/// sweep.
async fn assert_message_survives_outage(store: Blobs, set_down: impl Fn(bool)) {
    let (scan, received) = (Scan("0123456789".repeat(100_000)), Arc::new(Mutex::new(Vec::new())));
    let handler_received = Arc::clone(&received);
    let handler = Handler::new("read", move |scan: Scan, ctx: Context| {
        handler_received.lock().push((scan, ctx.attempt()));
        async { Ok(()) }
    });
    let claim_check = ClaimCheck::new(store.clone()).delete_after_consume();
    let builder = Bus::builder().claim_check(claim_check.clone());
    let bus = builder.endpoint(Endpoint::new("scans").handler(handler)).start(Memory::new());
    let bus = bus.await.unwrap();
    bus.pause("scans").unwrap();
    bus.send("scans", &scan).await.unwrap();
    bus.publish(&scan).await.unwrap();

    set_down(true);
    bus.resume("scans").unwrap();
    wait_until("the pause", || bus.health().endpoints[0].flow != Flow::Open).await;
    set_down(false);
    wait_until("both messages", || received.lock().len() == 2).await;
    assert!(*received.lock() == [(scan.clone(), 1), (scan, 1)]);
    assert_eq!(bus.errors("scans").count().await.unwrap(), 0);

    let count_bodies = async || {
        let entries = store.list("claim-checks/").try_collect::<Vec<_>>().await.unwrap();
        entries.iter().filter(|entry| entry.key.ends_with(".bin")).count()
    };
    wait_for_value("the bodies", 1, &count_bodies).await;
    let sweep = async |age| claim_check.clone().retention(age).sweep().await.unwrap();
    assert_eq!(sweep(Duration::from_secs(3600)).await, 0);
    wait_for_value("the sweep", true, async || sweep(Duration::from_secs(1)).await > 0).await;
    assert_eq!((count_bodies().await, bus.counters().blobs_left), (0, 0));
}

async fn assert_errors_are_classified(server: &Server) {
    let proxy = Proxy::start(&server.origin);
    let store = open_store(&server.url_with(&proxy.url(), BUCKET, SECRET));
    let set_down = |is_down| {
        proxy.refuse_connections(is_down);
        if is_down {
            proxy.close_connections();
        }
    };
    assert_message_survives_outage(store, set_down).await;

    let missing_bucket_store =
        open_store(&server.url_with(&server.origin, "no-such-bucket", SECRET));
    let error =
        missing_bucket_store.get(KEY, 9).await.expect_err("a missing bucket must be an error");
    assert!(error.to_string().contains("no-such-bucket"), "{error}");

    let wrong_key_store =
        open_store(&server.url_with(&server.origin, BUCKET, "a-wrong-secret-key"));
    let error = wrong_key_store.put(KEY, "payload".into()).await.unwrap_err();
    let debug_text = format!("{error:?} {wrong_key_store:?}");
    assert!(!error.is_outage() && debug_text.contains("credentials"), "{debug_text}");
    assert!(error.is_environment_fault(), "{debug_text}");
    let listing_error = wrong_key_store.list("claim-checks/").try_next().await.unwrap_err();
    assert!(!listing_error.is_outage(), "{listing_error}");
    assert!(!["a-wrong-secret", "YS13cm9uZy1zZWNyZXQ"].iter().any(|key| debug_text.contains(key)));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs SeaweedFS: run scripts/test"]
async fn s3_distinguishes_an_outage_a_missing_bucket_and_a_wrong_key_from_a_missing_blob() {
    assert_errors_are_classified(blobs::get_s3_server().await).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Azurite: run scripts/test"]
async fn azure_distinguishes_an_outage_a_missing_container_and_a_wrong_key_from_a_missing_blob() {
    assert_errors_are_classified(blobs::get_azure_server().await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unmounted_disk_is_an_outage_and_nothing_is_written_to_its_mount_point() {
    let directory = tempfile::tempdir().unwrap();
    let (mounted, unmounted) = (directory.path().join("a disk"), directory.path().join("away"));
    let store = open_store(url::Url::from_file_path(&mounted).unwrap().as_str());
    let set_down = |is_down| {
        let (from, to) = if is_down { (&mounted, &unmounted) } else { (&unmounted, &mounted) };
        std::fs::rename(from, to).unwrap();
    };
    assert_message_survives_outage(store.clone(), set_down).await;

    set_down(true);
    assert!(store.put(KEY, "a".into()).await.unwrap_err().is_outage());
    assert!(!mounted.exists());
}

#[test]
fn an_invalid_url_is_refused_without_being_quoted() {
    let cases = [
        ("hunter2", "file:///directory"),
        ("gs://bucket?key=hunter2", "s3://bucket/prefix"),
        ("file://host/hunter2", "file:///directory"),
        ("file:///directory?key=hunter2", "no settings"),
        ("s3://user:hunter2@bucket", "in its query"),
        ("s3://bucket?secret_acess_key=hunter2", "secret_acess_key"),
        ("az://container?access_key=hunter2&access_key=hunter2", "twice"),
    ];
    for (url, expected_fix) in cases {
        let error = Blobs::from_url(url).unwrap_err().to_string();
        assert!(error.contains(expected_fix) && !error.contains("hunter2"), "{url}: {error}");
    }
}

#[tokio::test]
async fn a_sweep_deletes_the_staged_files_that_a_crash_left_on_local_disk() {
    let directory = tempfile::tempdir().unwrap();
    let claim_check = ClaimCheck::new(Blobs::local(directory.path()).unwrap());
    let day = Duration::from_secs(24 * 3600);
    let files = [
        ("claim-checks/abandoned.bin#1", day, false),
        ("claim-checks/pins/abandoned#12", day, false),
        ("claim-checks/in-progress.bin#1", Duration::ZERO, true),
        ("claim-checks/notes#draft", day, true),
        ("claim-checks/notes#", day, true),
        ("unrelated#1", day, true),
    ];
    for (name, age, _) in files {
        let file = std::fs::File::create(directory.path().join(name)).unwrap();
        file.set_modified(std::time::SystemTime::now() - age).unwrap();
    }
    claim_check.retention(7 * day).sweep().await.unwrap();
    for (name, _, is_kept) in files {
        assert_eq!(directory.path().join(name).exists(), is_kept, "{name}");
    }
}
