//! Opens a provider's bucket as its environment variables say.
//!
//! Without credentials, `object_store` asks the machine's metadata service, which is the host's. So
//! each function here follows the order in which its builder looks for them, and refuses before that.

use std::path::Path;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::{ClientConfigKey, ObjectStore, RetryConfig};

use super::repo_url::Cloud;
use crate::error::usage;

/// For one request, which has up to 8 MiB.
const TIMEOUT: &str = "60s";
const RETRIES: usize = 8;
const RETRY_PATIENCE: Duration = Duration::from_secs(30);

type Store = Box<dyn ObjectStore>;

pub(super) fn open(cloud: Cloud, bucket: &str, may_ask_instance: bool) -> anyhow::Result<Store> {
    let retry =
        RetryConfig { max_retries: RETRIES, retry_timeout: RETRY_PATIENCE, ..Default::default() };
    let require = |has_credentials: bool, variables: &str| match has_credentials || may_ask_instance
    {
        true => Ok(()),
        false => Err(usage(format!(
            "there are no credentials for the bucket {bucket:?}; set {variables}, or allow asking the cloud's metadata service with --instance-credentials"
        ))),
    };
    // Whoever names such an endpoint means it, and the objects are encrypted.
    let is_http = |endpoint: Option<String>| {
        endpoint.is_some_and(|it| it.to_ascii_lowercase().starts_with("http://")).to_string()
    };
    let built = match cloud {
        Cloud::Amazon => {
            use AmazonS3ConfigKey::*;
            let builder = AmazonS3Builder::from_env();
            let has = |key| builder.get_config_value(&key).is_some();
            let has_credentials = has(AccessKeyId) || (has(WebIdentityTokenFile) && has(RoleArn));
            require(has_credentials, "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")?;
            let endpoint =
                [S3Endpoint, Endpoint].iter().find_map(|it| builder.get_config_value(it));
            let builder = builder
                .with_config(Client(ClientConfigKey::AllowHttp), is_http(endpoint))
                .with_config(Client(ClientConfigKey::Timeout), TIMEOUT);
            builder
                .with_bucket_name(bucket)
                .with_retry(retry)
                .build()
                .map(|it| Box::new(it) as Store)
        }
        Cloud::Google => {
            use GoogleConfigKey::*;
            let builder = GoogleCloudStorageBuilder::from_env();
            let keys = [ServiceAccount, ServiceAccountKey, ApplicationCredentials, BearerToken];
            let login = ".config/gcloud/application_default_credentials.json";
            let has_credentials = keys.iter().any(|key| builder.get_config_value(key).is_some())
                || std::env::var_os("HOME").is_some_and(|it| Path::new(&it).join(login).exists());
            require(has_credentials, "GOOGLE_APPLICATION_CREDENTIALS")?;
            let builder = builder.with_config(Client(ClientConfigKey::Timeout), TIMEOUT);
            builder
                .with_bucket_name(bucket)
                .with_retry(retry)
                .build()
                .map(|it| Box::new(it) as Store)
        }
        Cloud::Azure => {
            use AzureConfigKey::*;
            let builder = MicrosoftAzureBuilder::from_env();
            let value = |key| builder.get_config_value(&key).map(|it| it.to_ascii_lowercase());
            let (has, is_on) =
                (|key| value(key).is_some(), |key| value(key) == Some("true".into()));
            let has_secret = has(FederatedTokenFile) || has(ClientSecret);
            let has_credentials = [Token, AccessKey, SasKey].into_iter().any(has)
                || (has(ClientId) && has(AuthorityId) && has_secret)
                || is_on(UseAzureCli)
                || is_on(UseEmulator);
            let is_managed = value(CredentialType) == Some("managed_identity".into());
            let variables = "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY";
            require(has_credentials && !is_managed, variables)?;
            let allows_http = is_http(value(Endpoint));
            let builder = builder
                .with_config(Client(ClientConfigKey::AllowHttp), allows_http)
                .with_config(Client(ClientConfigKey::Timeout), TIMEOUT);
            let builder = builder.with_container_name(bucket).with_retry(retry);
            builder.build().map(|it| Box::new(it) as Store)
        }
    };
    built.map_err(|error| {
        usage(format!("the settings for the bucket {bucket:?} are wrong: {error}"))
    })
}
