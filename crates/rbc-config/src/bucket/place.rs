//! The URL of a ledger's bucket.

use std::fmt;
use std::str::FromStr;

use object_store::path::Path;
use url::Url;

use crate::data::repo_url::{Cloud, RepoUrl};

const MAX_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BucketUrl {
    pub(super) cloud: Cloud,
    pub(super) bucket: String,
    pub(super) folder: Path,
    /// Azure's.
    pub(super) account: Option<String>,
    endpoint: Option<Url>,
    /// Amazon's.
    region: Option<String>,
}

impl BucketUrl {
    /// Without a slash at its end.
    pub(super) fn endpoint(&self) -> String {
        match (&self.endpoint, self.cloud) {
            (Some(endpoint), _) => endpoint.as_str().trim_end_matches('/').to_owned(),
            (None, Cloud::Amazon) => format!("https://s3.{}.amazonaws.com", self.region()),
            (None, Cloud::Google) => "https://storage.googleapis.com".to_owned(),
            (None, Cloud::Azure) => {
                format!(
                    "https://{}.blob.core.windows.net",
                    self.account.as_deref().unwrap_or_default()
                )
            }
        }
    }

    pub(super) fn region(&self) -> &str {
        self.region.as_deref().unwrap_or("us-east-1")
    }

    /// Whether it is reached without TLS.
    pub(crate) fn is_plain(&self) -> bool {
        self.endpoint.as_ref().is_some_and(|endpoint| endpoint.scheme() == "http")
    }

    /// `HOST:PORT`, unless it is the provider's own.
    pub(crate) fn address(&self) -> Option<String> {
        let endpoint = self.endpoint.as_ref()?;
        Some(format!("{}:{}", endpoint.host_str()?, endpoint.port_or_known_default()?))
    }
}

impl FromStr for BucketUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (place, query) = text.trim().split_once('?').unwrap_or((text, ""));
        let Some(RepoUrl::Cloud(cloud, bucket, folder)) =
            place.parse().ok().filter(|_| text.len() <= MAX_BYTES)
        else {
            return Err(format!(
                "write a bucket as s3://BUCKET/PREFIX, with gs:// or az:// for those providers, in up to {MAX_BYTES} bytes, and without credentials"
            ));
        };
        let mut url = Self { cloud, bucket, folder, account: None, endpoint: None, region: None };
        for (key, value) in url::form_urlencoded::parse(query.as_bytes()) {
            let is_repeated = match (key.to_ascii_lowercase().as_str(), cloud) {
                ("endpoint", _) => url.endpoint.replace(parse_endpoint(&value)?).is_some(),
                ("region", Cloud::Amazon) => url.region.replace(parse_word(&value)?).is_some(),
                ("account", Cloud::Azure) => url.account.replace(parse_word(&value)?).is_some(),
                _ => {
                    return Err("after `?`, a bucket takes `endpoint`, with `region` for s3:// and `account` for az://; credentials come from the provider's variables".into());
                }
            };
            if is_repeated {
                return Err(format!("the bucket's `{key}` is given twice"));
            }
        }
        if cloud == Cloud::Azure && url.account.is_none() && url.endpoint.is_none() {
            return Err("the environment does not choose a ledger, so write az://CONTAINER/PREFIX?account=NAME".into());
        }
        Ok(url)
    }
}

fn parse_endpoint(text: &str) -> Result<Url, String> {
    let is_bare = |url: &Url| {
        ["http", "https"].contains(&url.scheme())
            && !url.as_str().contains(['@', '?', '#', '&', '%', '+'])
    };
    let url = Url::parse(text).ok().filter(is_bare);
    url.ok_or_else(|| "a bucket's endpoint is https://HOST[:PORT][/PATH], and nothing more".into())
}

fn parse_word(text: &str) -> Result<String, String> {
    let is_plain =
        !text.is_empty() && text.chars().all(|it| it.is_ascii_alphanumeric() || it == '-');
    let word = is_plain.then(|| text.to_ascii_lowercase());
    word.ok_or_else(|| "a region or an account has only letters, digits and '-'".into())
}

/// Each way to write a URL gives the same text, since the fingerprint and a sealed record have it.
impl fmt::Display for BucketUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        RepoUrl::Cloud(self.cloud, self.bucket.clone(), self.folder.clone()).fmt(f)?;
        let endpoint = self.endpoint.as_ref().map(|_| self.endpoint());
        let options =
            [("endpoint", &endpoint), ("region", &self.region), ("account", &self.account)];
        let given = options.into_iter().filter_map(|(key, value)| Some((key, value.as_ref()?)));
        given
            .zip(['?', '&', '&'])
            .try_for_each(|((key, value), joint)| write!(f, "{joint}{key}={value}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_to_write_a_url_names_one_place() {
        let clean = "s3://b/x?endpoint=https://h:9&region=eu-1";
        for text in [clean, "S3://b/x/?Region=EU-1&endpoint=HTTPS%3A%2F%2FH%3A9%2F\r"] {
            assert_eq!(text.parse::<BucketUrl>().unwrap().to_string(), clean);
        }
        for bad in [
            "s3://k:s@b/x",
            "s3://b?secret=s",
            "s3://b?region=evil.example/",
            "s3://b?region=a&region=b",
            "s3://b?endpoint=h:9",
            "s3://b?endpoint=https://k:s@h",
            "gs://b?region=a",
            "az://b/x",
        ] {
            assert!(bad.parse::<BucketUrl>().is_err(), "{bad}");
        }
    }
}
