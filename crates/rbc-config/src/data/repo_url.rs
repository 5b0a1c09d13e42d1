//! Repository URLs.

use std::fmt;
use std::path::{PathBuf, absolute};
use std::str::FromStr;

use rbc_types::Digest;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RepoUrl {
    File(PathBuf),
    /// A bucket, and a folder in it.
    Cloud(Cloud, String, object_store::path::Path),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cloud {
    Amazon,
    Google,
    Azure,
}

impl Cloud {
    fn scheme(self) -> &'static str {
        match self {
            Self::Amazon => "s3",
            Self::Google => "gs",
            Self::Azure => "az",
        }
    }
}

impl RepoUrl {
    /// What the ledger knows it by.
    pub(super) fn place(&self) -> Digest {
        rbc_crypto::sha256(self.to_string().as_bytes())
    }
}

impl FromStr for RepoUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (scheme, rest) = text.trim().split_once(':').unwrap_or_default();
        let (scheme, after_slashes) = (scheme.to_ascii_lowercase(), rest.strip_prefix("//"));
        let mut clouds = [Cloud::Amazon, Cloud::Google, Cloud::Azure].into_iter();
        if let Some((cloud, rest)) = clouds.find(|it| it.scheme() == scheme).zip(after_slashes) {
            let (bucket, folder) = rest.split_once('/').unwrap_or((rest, ""));
            let is_plain = |it: char| it.is_ascii_alphanumeric() || "-._".contains(it);
            if bucket.is_empty() || !bucket.chars().all(is_plain) || folder.contains(['?', '#']) {
                return Err(format!(
                    "write {scheme}://BUCKET/PREFIX alone; the endpoint and the credentials come from the provider's environment variables"
                ));
            }
            let folder = object_store::path::Path::parse(folder).map_err(|it| it.to_string())?;
            return Ok(Self::Cloud(cloud, bucket.to_owned(), folder));
        }
        let path = after_slashes.map_or(Some(rest), |it| it.starts_with('/').then_some(it));
        match path.filter(|path| scheme == "file" && !path.is_empty()) {
            Some(path) if path.starts_with('~') => {
                Err("the shell leaves ~ as it is here; write $HOME".into())
            }
            Some(path) => {
                let path = absolute(path).map_err(|error| error.to_string())?;
                Ok(Self::File(path.components().collect()))
            }
            None => Err(
                "write file:PATH, s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or az://CONTAINER/PREFIX"
                    .into(),
            ),
        }
    }
}

impl fmt::Display for RepoUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => write!(f, "file:{}", path.display()),
            Self::Cloud(cloud, bucket, folder) => {
                write!(f, "{}://{bucket}/{folder}", cloud.scheme())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_to_write_a_url_names_one_place() {
        for (ways, clean) in [
            (&["file:/a/b c", "FILE:///a/./b c/", " file:/a//b c\r"][..], "file:/a/b c"),
            (&["s3://b/x/y", "S3://b/x/y/"], "s3://b/x/y"),
            (&["az://b", "az://b/"], "az://b/"),
        ] {
            ways.iter()
                .for_each(|it| assert_eq!(it.parse::<RepoUrl>().unwrap().to_string(), clean));
        }
        for bad in [
            "/a",
            "file:",
            "file://host/a",
            "s3:b",
            "s3://",
            "s3://k:s@b/",
            "s3://b/x?e=1",
            "gs://b/../x",
        ] {
            assert!(bad.parse::<RepoUrl>().is_err(), "{bad}");
        }
    }
}
