//! The `--export` file, to which a purge writes messages before it deletes them.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::Path,
};

use serde::Serialize;

use crate::{
    error::{CliError, CliResult, Exit},
    terminal::to_json_line,
};

/// The file is created by the first `append`, so a declined purge leaves no file.
pub(crate) struct Export<'a> {
    path: &'a Path,
    file: Option<BufWriter<File>>,
}

impl<'a> Export<'a> {
    pub(crate) fn new(path: &'a Path) -> CliResult<Self> {
        let cause = if path.symlink_metadata().is_ok() {
            "the file already exists, and may be the only copy of previously purged messages; \
             choose a new path"
        } else if path == Path::new("-") {
            "messages must be synced to disk before they are deleted; pass a file path"
        } else {
            return Ok(Self { path, file: None });
        };
        Err(Exit::Usage.with_message(format_args!("cannot export to {}: {cause}", path.display())))
    }

    pub(crate) fn append(&mut self, record: &impl Serialize) -> CliResult {
        let (path, line) = (self.path, to_json_line(record)?);
        let file = match &mut self.file {
            Some(file) => file,
            empty_slot => {
                empty_slot.insert(create_file(path).map_err(|error| export_error(path, &error))?)
            }
        };
        file.write_all(line.as_bytes()).map_err(|error| export_error(path, &error))
    }

    /// Flushes and syncs the file, so that every appended record survives a power failure.
    pub(crate) fn sync(&mut self) -> CliResult {
        let Some(file) = &mut self.file else { return Ok(()) };
        let result = file.flush().and_then(|()| file.get_ref().sync_all());
        result.map_err(|error| export_error(self.path, &error))
    }
}

fn create_file(path: &Path) -> io::Result<BufWriter<File>> {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let file = options.write(true).create_new(true).open(path)?;
    // The directory entry is not durable until the parent directory is synced too.
    #[cfg(unix)]
    if let Some(directory) = std::path::absolute(path)?.parent() {
        File::open(directory)?.sync_all()?;
    }
    Ok(BufWriter::new(file))
}

fn export_error(path: &Path, error: &io::Error) -> CliError {
    Exit::Refused.with_message(format_args!(
        "cannot export to {}: {error}; anything that is not in the file has not been deleted",
        path.display()
    ))
}
