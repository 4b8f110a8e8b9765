//! The public store type and its constructors.

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use object_store::{ObjectStore, local::LocalFileSystem};
use surebus_core::Error;

use crate::local::create_directory_durably;

/// The directories that a claim check writes to.
const DIRECTORIES: [&str; 2] = ["claim-checks/pins", "claim-checks/consumed"];

/// A claim check's blob store, on any backend of [`object_store`]. Clones are the same store.
#[derive(Clone)]
pub struct Blobs {
    pub(crate) objects: Arc<dyn ObjectStore>,
    /// The store's name in error messages.
    pub(crate) name: String,
    /// On local disk, a directory that exists as long as the disk is mounted.
    pub(crate) mount_marker_directory: Option<PathBuf>,
    /// On local disk, the directory that keys are relative to.
    pub(crate) root: Option<PathBuf>,
}

impl Blobs {
    /// Opens a store in `directory`, which is created if it is missing. A put returns after
    /// `fsync`.
    pub fn local(directory: impl AsRef<Path>) -> Result<Self, Error> {
        let directory = directory.as_ref();
        let config_error = |cause: &dyn fmt::Display| {
            Error::Config(format!(
                "cannot use directory {directory:?} for the claim check: {cause}"
            ))
        };
        let root = std::path::absolute(directory).map_err(|error| config_error(&error))?;
        for name in DIRECTORIES {
            create_directory_durably(&root.join(name)).map_err(|error| config_error(&error))?;
        }
        let file_system =
            LocalFileSystem::new_with_prefix(&root).map_err(|error| config_error(&error))?;
        Ok(Self {
            mount_marker_directory: Some(root.join(DIRECTORIES[0])),
            root: Some(root),
            ..Self::new(file_system.with_fsync(true))
        })
    }

    /// Wraps a store that you have configured. Its puts must be durable when they return, which
    /// those of a `LocalFileSystem` are not by default.
    pub fn new(objects: impl ObjectStore) -> Self {
        Self {
            name: objects.to_string(),
            objects: Arc::new(objects),
            mount_marker_directory: None,
            root: None,
        }
    }
}

/// Shows only the name, since the `Debug` output of a cloud store may contain its credentials.
impl fmt::Debug for Blobs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Blobs").field(&self.name).finish()
    }
}
