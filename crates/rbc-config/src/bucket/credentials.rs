//! A bucket's credentials: from the provider's usual variables, or sealed in a configuration.

use std::path::Path;

use anyhow::anyhow;
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use rbc_crypto::{Keys, ObjectKey};
use serde::{Deserialize, Serialize};

use super::place::BucketUrl;
use crate::data::repo_url::Cloud;
use crate::error::usage;
use crate::text::read_plain;

const VERSION: u8 = 1;
/// The version and a salt.
const HEADER_BYTES: usize = 17;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Credentials {
    /// Amazon's key id, or Azure's account.
    pub(super) name: String,
    pub(super) secret: Secret,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Secret {
    /// Google's is a service account's JSON.
    Key(String),
    /// Amazon's temporary key, and its token.
    Session(String, String),
    /// Azure's shared access signature.
    Signature(String),
}

impl Credentials {
    pub(crate) fn from_variables(url: &BucketUrl) -> anyhow::Result<Self> {
        let value = |name: &str| {
            Some(std::env::var(name).ok()?.trim().to_owned()).filter(|it| !it.is_empty())
        };
        let (name, secret, wanted) = match url.cloud {
            Cloud::Amazon => {
                let secret =
                    value("AWS_SECRET_ACCESS_KEY").map(|key| match value("AWS_SESSION_TOKEN") {
                        Some(token) => Secret::Session(key, token),
                        None => Secret::Key(key),
                    });
                (value("AWS_ACCESS_KEY_ID"), secret, "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
            }
            Cloud::Google => {
                let wanted = "GOOGLE_APPLICATION_CREDENTIALS";
                let key = value(wanted).map(|file| read_plain(Path::new(&file))).transpose();
                let key = key.map_err(|error| usage(format!("cannot read {wanted}: {error}")))?;
                let key = key.map(|key| Secret::Key(key.trim_start_matches('\u{feff}').to_owned()));
                (Some(String::new()), key, wanted)
            }
            Cloud::Azure => {
                let key = value("AZURE_STORAGE_ACCOUNT_KEY")
                    .or_else(|| value("AZURE_STORAGE_ACCESS_KEY"));
                let token =
                    value("AZURE_STORAGE_SAS_TOKEN").or_else(|| value("AZURE_STORAGE_SAS_KEY"));
                let name = url.account.clone().or_else(|| value("AZURE_STORAGE_ACCOUNT_NAME"));
                let wanted = "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY";
                (name, key.map(Secret::Key).or(token.map(Secret::Signature)), wanted)
            }
        };
        let is_plain = |name: &String| name.chars().all(|it| it.is_ascii_graphic());
        name.filter(is_plain).zip(secret).map(|(name, secret)| Self { name, secret }).ok_or_else(|| {
            usage(format!(
                "there are no credentials for the ledger's bucket {:?}; set {wanted}. `rbc ledger credentials` then seals them for a configuration",
                url.bucket
            ))
        })
    }

    /// The line of a configuration that has `sealed`.
    pub(crate) fn setting(sealed: &str) -> String {
        format!("bucket_credentials = {}", toml::Value::from(sealed))
    }

    /// They open only for this provider's endpoint.
    pub(crate) fn seal(&self, url: &BucketUrl, keys: &Keys) -> anyhow::Result<String> {
        if matches!(self.secret, Secret::Session(..)) {
            return Err(usage(
                "credentials with AWS_SESSION_TOKEN expire, and the volume would then lose its ledger; use a key that lasts",
            ));
        }
        let mut header = [VERSION; HEADER_BYTES];
        getrandom::fill(&mut header[1..]).map_err(|error| anyhow!("no random bytes: {error}"))?;
        let mut sealed = header.to_vec();
        key(url, keys, &header).append(&mut sealed, &serde_json::to_vec(self)?);
        Ok(BASE64.encode(sealed))
    }

    pub(crate) fn open(text: &str, url: &BucketUrl, keys: &Keys) -> anyhow::Result<Self> {
        let sealed = BASE64.decode(String::from_iter(text.split_whitespace())).unwrap_or_default();
        let parts = sealed.split_first_chunk::<HEADER_BYTES>();
        if let Some(([newer, ..], _)) = parts.filter(|(header, _)| header[0] > VERSION) {
            return Err(usage(format!(
                "bucket_credentials has format version {newer}, which needs a newer rbc, or is not from `rbc ledger credentials`"
            )));
        }
        let json =
            parts.and_then(|(header, rest)| key(url, keys, header).open(HEADER_BYTES as u32, rest));
        json.and_then(|json| serde_json::from_slice(&json).ok()).ok_or_else(|| {
            usage("bucket_credentials is not sealed for this volume and this endpoint; put in what `rbc ledger credentials` prints")
        })
    }
}

fn key(url: &BucketUrl, keys: &Keys, header: &[u8; HEADER_BYTES]) -> ObjectKey {
    keys.credentials_key(&[header, url.endpoint().as_bytes()].concat())
}
