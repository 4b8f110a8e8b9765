//! The file system operations of a local store that object_store does not provide.

use std::{
    fs::{self, File},
    io,
    path::Path,
    time::Duration,
};

use walkdir::{DirEntry, WalkDir};

/// Creates `directory` and syncs the parent of each new directory. A put syncs only its own
/// directory, which a power failure could still remove together with an unsynced ancestor.
pub(crate) fn create_directory_durably(directory: &Path) -> io::Result<()> {
    let missing_count = directory.ancestors().take_while(|ancestor| !ancestor.exists()).count();
    fs::create_dir_all(directory)?;
    // Windows cannot open a directory as a file, and journals directory entries itself.
    let sync_count = if cfg!(unix) { missing_count } else { 0 };
    directory
        .ancestors()
        .skip(1)
        .take(sync_count)
        .try_for_each(|parent| File::open(parent)?.sync_all())
}

/// Deletes the staged files under `directory` that were last written more than `min_age` ago.
///
/// object_store writes a blob to `KEY#NUMBER` and then renames it, so an interrupted put leaves
/// that file. object_store neither lists nor deletes such names.
pub(crate) fn delete_staged_files(directory: &Path, min_age: Duration) -> io::Result<()> {
    for entry in WalkDir::new(directory) {
        match entry.map_err(io::Error::from).and_then(|entry| delete_if_stale(&entry, min_age)) {
            // A put has renamed the file, or another sweep has deleted it.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            result => result?,
        }
    }
    Ok(())
}

fn delete_if_stale(entry: &DirEntry, min_age: Duration) -> io::Result<()> {
    let suffix = entry.file_name().to_str().and_then(|name| Some(name.split_once('#')?.1));
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    if entry.file_type().is_file()
        && suffix.is_some_and(is_number)
        && entry.metadata()?.modified()?.elapsed().is_ok_and(|age| age > min_age)
    {
        fs::remove_file(entry.path())?;
    }
    Ok(())
}
