//! Implements [`BlobStore`] with object_store.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use object_store::{Error, ObjectMeta, ObjectStore, ObjectStoreExt, path::Path};
use surebus_core::store::{BlobEntry, BlobList, BlobStore, Bytes, StoreError, async_trait};

use crate::{blobs::Blobs, error::convert_error, local::delete_staged_files};

/// A prefix without blobs. Listing it only tests whether the store exists.
const PROBE_PREFIX: &str = "claim-checks/nothing";

#[async_trait]
impl BlobStore for Blobs {
    async fn put(&self, key: &str, bytes: Bytes) -> Result<(), StoreError> {
        // On an unmounted disk, a put would create the directories on the file system under the
        // mount point.
        self.verify_mounted()?;
        self.objects
            .put(&key.into(), bytes.into())
            .await
            .map(drop)
            .map_err(|error| self.convert_error(error))
    }

    async fn get(&self, key: &str, max_bytes: usize) -> Result<Option<Bytes>, StoreError> {
        match self.read_up_to(&key.into(), max_bytes).await {
            Ok(bytes) => Ok(Some(bytes)),
            // A missing bucket, container or disk gives the same error as a missing blob.
            Err(Error::NotFound { .. }) => {
                self.list(PROBE_PREFIX).try_next().await?;
                Ok(None)
            }
            Err(error) => Err(self.convert_error(error)),
        }
    }

    async fn delete(&self, key: &str) -> Result<(), StoreError> {
        match self.objects.delete(&key.into()).await {
            Ok(()) | Err(Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(self.convert_error(error)),
        }
    }

    fn list(&self, prefix: &str) -> BlobList<'_> {
        if let Err(error) = self.verify_mounted() {
            return futures_util::stream::iter([Err(error)]).boxed();
        }
        let to_entry = |metadata: ObjectMeta| BlobEntry {
            key: metadata.location.into(),
            stored_at: metadata.last_modified.into(),
        };
        self.objects
            .list(Some(&prefix.into()))
            .map_ok(to_entry)
            .map_err(|error| self.convert_error(error))
            .boxed()
    }

    async fn delete_incomplete_puts(
        &self,
        prefix: &str,
        min_age: Duration,
    ) -> Result<(), StoreError> {
        // A cloud store's put is one request, which leaves nothing if it is interrupted.
        let Some(directory) = self.root.as_ref().map(|root| root.join(prefix)) else {
            return Ok(());
        };
        let deletion =
            tokio::task::spawn_blocking(move || delete_staged_files(&directory, min_age));
        deletion.await.unwrap_or_else(|error| Err(error.into())).map_err(|error| {
            self.convert_error(Error::Generic { store: "LocalFileSystem", source: error.into() })
        })
    }
}

impl Blobs {
    /// Reads the first `max_bytes` of a blob. It uses no range request, since some stores reject
    /// one for an empty blob.
    async fn read_up_to(&self, path: &Path, max_bytes: usize) -> Result<Bytes, Error> {
        let object = self.objects.get(path).await?;
        if object.meta.size <= max_bytes as u64 {
            return object.bytes().await;
        }
        let (mut chunks, mut bytes) = (object.into_stream(), Vec::new());
        while bytes.len() < max_bytes
            && let Some(chunk) = chunks.try_next().await?
        {
            bytes.extend_from_slice(&chunk[..chunk.len().min(max_bytes - bytes.len())]);
        }
        Ok(bytes.into())
    }

    fn verify_mounted(&self) -> Result<(), StoreError> {
        match self.mount_marker_directory.as_ref().filter(|directory| !directory.is_dir()) {
            Some(directory) => Err(StoreError::unavailable(format!(
                "the directory {directory:?} is missing; mount its disk, or create it again"
            ))),
            None => Ok(()),
        }
    }

    fn convert_error(&self, error: Error) -> StoreError {
        convert_error(&self.name, &error)
    }
}
