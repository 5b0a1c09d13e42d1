//! A bucket as a ledger. Only the configuration says where it is and whom to trust there.

pub(crate) mod credentials;
pub(crate) mod place;

use std::sync::Arc;

use object_store::aws::AmazonS3Builder;
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::client::{HttpClient, HttpConnector};
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::prefix::PrefixStore;
use object_store::{ClientOptions, ObjectStore, RetryConfig};
use rbc_ledger::BucketLedger;
use reqwest::Certificate;

use self::credentials::{Credentials, Secret};
use self::place::BucketUrl;
use crate::data::repo_url::Cloud;
use crate::error::usage;

/// The library's own client would take proxies and authorities from the environment, and follow
/// a redirection to anywhere.
#[derive(Debug)]
struct Connector(reqwest::Client);

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.0.clone()))
    }
}

/// Without an `authority` in PEM, Mozilla's count. Without `credentials`, it asks as anyone could.
pub(crate) fn open(
    url: &BucketUrl,
    authority: Option<&str>,
    credentials: Option<Credentials>,
) -> anyhow::Result<BucketLedger> {
    let mozillas = webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter();
    let roots = match authority {
        Some(pem) => Certificate::from_pem_bundle(pem.as_bytes()),
        None => mozillas.map(|root| Certificate::from_der(root)).collect(),
    };
    let roots = roots.ok().filter(|roots| !roots.is_empty());
    let roots = roots.ok_or_else(|| usage("bucket_ca has no certificate in PEM"))?;
    let url = url.clone();
    let dial = move || {
        connect(&url, roots.clone(), credentials.as_ref())
            .map_err(|error| format!("the settings for the ledger's bucket are wrong: {error:#}"))
    };
    dial().map_err(usage)?;
    Ok(BucketLedger::new(dial))
}

fn connect(
    url: &BucketUrl,
    roots: Vec<Certificate>,
    credentials: Option<&Credentials>,
) -> anyhow::Result<Arc<dyn ObjectStore>> {
    let client = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    let client = client.http1_only().tls_certs_only(roots).https_only(!url.is_plain());
    let (connector, endpoint) = (Connector(client.build()?), url.endpoint());
    // A caller repeats what it must, and knows that it has (R8).
    let retry = RetryConfig { max_retries: 0, ..RetryConfig::default() };
    // Each builder is given some credential, or it would turn to the metadata service.
    let (name, secret) = match credentials {
        Some(Credentials { name, secret, .. }) => (name.as_str(), Some(secret)),
        None => ("anyone", None),
    };
    let store: Box<dyn ObjectStore> = match url.cloud {
        Cloud::Amazon => {
            let mut builder = AmazonS3Builder::new().with_access_key_id(name);
            builder = match secret {
                Some(Secret::Key(key)) => builder.with_secret_access_key(key),
                Some(Secret::Session(key, token)) => {
                    builder.with_secret_access_key(key).with_token(token)
                }
                _ => builder.with_secret_access_key("").with_skip_signature(true),
            };
            let builder = builder.with_endpoint(endpoint).with_region(url.region());
            let builder = builder.with_bucket_name(&url.bucket).with_disable_bulk_delete(true);
            Box::new(builder.with_retry(retry).with_http_connector(connector).build()?)
        }
        Cloud::Google => {
            let builder = GoogleCloudStorageBuilder::new().with_base_url(&endpoint);
            let builder = match secret {
                Some(Secret::Key(key)) => builder.with_service_account_key(key),
                _ => builder.with_bearer_token("").with_skip_signature(true),
            };
            let builder = builder.with_bucket_name(&url.bucket).with_disable_bulk_delete(true);
            Box::new(builder.with_retry(retry).with_http_connector(connector).build()?)
        }
        Cloud::Azure => {
            let builder = MicrosoftAzureBuilder::new().with_endpoint(endpoint);
            let builder = match secret {
                Some(Secret::Key(key)) => builder.with_access_key(key),
                Some(Secret::Signature(token)) => {
                    builder.with_config(AzureConfigKey::SasKey, token)
                }
                _ => builder.with_bearer_token_authorization("").with_skip_signature(true),
            };
            let builder = builder.with_account(url.account.as_deref().unwrap_or(name));
            let builder = builder.with_container_name(&url.bucket);
            Box::new(builder.with_retry(retry).with_http_connector(connector).build()?)
        }
    };
    Ok(Arc::new(PrefixStore::new(store, url.folder.clone())))
}
