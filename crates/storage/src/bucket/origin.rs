//! The objects under a prefix, or one object, as plain files.

use std::collections::HashSet;
use std::ops::Range;

use bytes::Bytes;
use futures::TryStreamExt;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStoreExt};

use super::{Bucket, time_of};
use crate::origin::changed;
use crate::{BucketUrl, Error, ErrorKind, Origin, OriginFile, Pace, Result, Way};

pub(crate) struct Objects {
    bucket: Bucket,
    /// The folder above the object, if the URL names just one.
    above: Option<String>,
    listed: Vec<ObjectMeta>,
}

impl Objects {
    pub(crate) fn open(url: &BucketUrl) -> Result<Self> {
        let bucket = Bucket::open(url, None)?;
        let (root, store) = (bucket.path("")?, &bucket.client.store);
        let mut listed: Vec<_> = bucket.run("", store.list(Some(&root)).try_collect())?;
        // Some tools mark a folder with an empty object.
        let ends = |key: &'_ str| Vec::from_iter(key.match_indices('/').map(|(end, _)| end));
        let keys = listed.iter().map(|object| object.location.as_ref());
        let folders: HashSet<String> =
            keys.flat_map(|key| ends(key).into_iter().map(move |end| key[..end].into())).collect();
        listed.retain(|ObjectMeta { location, size, .. }| {
            *location != root && (*size > 0 || !folders.contains(location.as_ref()))
        });
        if !listed.is_empty() {
            return Ok(Self { bucket, above: None, listed });
        }
        let found = root.filename().map(|name| (name, bucket.run("", store.head(&root))));
        match found {
            Some((name, Ok(object))) => {
                let above = url.prefix[..url.prefix.len() - name.len() - 1].into();
                Ok(Self { bucket, above: Some(above), listed: vec![object] })
            }
            Some((_, Err(error))) if error.kind != ErrorKind::NotFound => Err(error),
            _ => Err(Error::new(ErrorKind::NotFound, &bucket.location, "no objects are there")),
        }
    }

    fn prefix(&self) -> &str {
        self.above.as_ref().unwrap_or(&self.bucket.prefix)
    }
}

impl Origin for Objects {
    fn files(&self) -> Result<Vec<OriginFile>> {
        let file = |object: &ObjectMeta| {
            Some(OriginFile {
                path: object.location.as_ref().strip_prefix(self.prefix())?.into(),
                size: object.size,
                modified: time_of(object),
                tag: object.e_tag.clone(),
            })
        };
        Ok(self.listed.iter().filter_map(file).collect())
    }

    fn read(&self, file: &OriginFile, range: Range<u64>) -> Result<Bytes> {
        let key = if self.above.is_some() { "" } else { &file.path };
        let (path, length): (Path, _) = (self.bucket.path(key)?, range.end - range.start);
        let options = super::stragglers::resumable(range).with_if_match(file.tag.clone());
        let read = self.bucket.run(key, async {
            let reply = self.bucket.client.store.get_opts(&path, options).await?;
            Ok((reply.meta.size, reply.bytes().await?))
        });
        match read {
            Ok((size, bytes)) if (size, bytes.len() as u64) == (file.size, length) => Ok(bytes),
            Err(error) if error.kind == ErrorKind::Archived => Err(Error::new(
                ErrorKind::Other,
                self.describe(&file.path),
                "it is in an archive class; restore it first",
            )),
            Err(error) if !matches!(error.kind, ErrorKind::Exists | ErrorKind::NotFound) => {
                Err(error)
            }
            _ => Err(changed(self.describe(&file.path))),
        }
    }

    fn pace(&self) -> Pace {
        self.bucket.transport.link.pace(Way::Down)
    }

    fn describe(&self, path: &str) -> String {
        let key = if self.above.is_some() { "" } else { path };
        self.bucket.location.describe(key).trim_end_matches('/').into()
    }
}
