//! Reading the files and folders that `--filename` names.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use machinist::api::manifest::{self, Manifest};

pub fn read_all(paths: &[PathBuf], recursive: bool) -> Result<Vec<Manifest>> {
    let mut manifests = Vec::new();
    for path in paths {
        let found = read(path, recursive)?;
        ensure!(!found.is_empty(), "{}: it holds no object", path.display());
        manifests.extend(found);
    }
    Ok(manifests)
}

fn read(path: &Path, recursive: bool) -> Result<Vec<Manifest>> {
    let unreadable = || format!("cannot read {}", path.display());
    if path == Path::new("-") {
        return Ok(manifest::read("standard input", std::io::stdin())?);
    } else if !path.is_dir() {
        return Ok(manifest::read(&path.display().to_string(), File::open(path).with_context(unreadable)?)?);
    }
    let mut manifests = Vec::new();
    let entries = path.read_dir().and_then(Iterator::collect::<Result<Vec<_>, _>>).with_context(unreadable)?;
    for entry in entries.iter().sorted_by_key(|entry| entry.path()) {
        let is_manifest = entry
            .path()
            .extension()
            .is_some_and(|ending| ["yaml", "yml", "json"].iter().any(|known| ending.eq_ignore_ascii_case(known)));
        // A symbolic link to a folder is not followed, since it may form a cycle.
        let is_wanted = if entry.path().is_dir() { recursive && entry.file_type()?.is_dir() } else { is_manifest };
        if is_wanted {
            manifests.extend(read(&entry.path(), recursive)?);
        }
    }
    Ok(manifests)
}
