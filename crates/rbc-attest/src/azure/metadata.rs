//! The host's instance metadata service. Nothing that it says is trusted.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD_INDIFFERENT as BASE64URL;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::Agent;

use crate::error::no_report;
use crate::tdx::Quote;
use crate::{AttestError, Certificates};

const PATIENCE: Duration = Duration::from_secs(10);
/// An answer has under 10 KiB.
const MAX_ANSWER_BYTES: u64 = 64 << 10;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Certification {
    vcek_cert: String,
    certificate_chain: String,
}

#[derive(Deserialize)]
struct Quoted {
    quote: String,
}

pub(super) fn certificates(service: &str) -> Result<Certificates, AttestError> {
    let answer: Certification = ask(service, "metadata/THIM/amd/certification", None)?;
    let text = format!("{}\n{}", answer.vcek_cert, answer.certificate_chain);
    let certificates = Certificates::from_pem(text.as_bytes());
    certificates.ok_or_else(|| no_report(service, "its certificates are malformed"))
}

pub(super) fn quote(service: &str, td_report: &[u8]) -> Result<Quote, AttestError> {
    let request = serde_json::json!({ "report": BASE64URL.encode(td_report) });
    let answer: Quoted = ask(service, "acc/tdquote", Some(request.to_string()))?;
    Quote::parse(&BASE64URL.decode(answer.quote).map_err(|error| no_report(service, error))?)
}

/// It goes to that address alone: through no proxy, and after no redirect.
fn ask<T: DeserializeOwned>(
    service: &str,
    path: &str,
    body: Option<String>,
) -> Result<T, AttestError> {
    let settings =
        Agent::config_builder().proxy(None).max_redirects(0).timeout_global(Some(PATIENCE));
    let (agent, url) =
        (Agent::from(settings.build()), format!("{}/{path}", service.trim_end_matches('/')));
    let answer = match body {
        Some(body) => {
            agent.post(&url).header("Metadata", "true").content_type("application/json").send(body)
        }
        None => agent.get(&url).header("Metadata", "true").call(),
    };
    let text = answer
        .and_then(|it| it.into_body().into_with_config().limit(MAX_ANSWER_BYTES).read_to_vec());
    let failed = |why: String| no_report(&url, format!("{why}; check metadata_url"));
    serde_json::from_slice(&text.map_err(|error| failed(error.to_string()))?)
        .map_err(|_| failed("its answer is not what Azure's would be".into()))
}
