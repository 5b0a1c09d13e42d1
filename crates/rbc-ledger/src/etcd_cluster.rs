//! Calls to an etcd cluster: its members in turn, TLS, and a user's tokens.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use tonic::{Code, Request, Response, Status};

use crate::etcd::api::AuthenticateRequest;
use crate::etcd::api::auth_client::AuthClient;
use crate::etcd::api::kv_client::KvClient;
use crate::{LedgerError, Line};

/// For one round trip of TCP's own.
const TCP_TIMEOUT: Duration = Duration::from_secs(2);

/// PEM text.
pub struct EtcdTls {
    /// The certificate that has signed the members'.
    pub authority: Vec<u8>,
    /// The client's certificate and private key.
    pub client: Option<(Vec<u8>, Vec<u8>)>,
    /// It is here so that no password is sent without TLS.
    pub login: Option<EtcdLogin>,
}

/// One of etcd's users.
#[derive(Clone)]
pub struct EtcdLogin {
    /// Its name.
    pub user: String,
    /// No message quotes it.
    pub password: String,
}

pub(crate) type Kv = KvClient<InterceptedService<Channel, Token>>;

/// None without a user, and while etcd has authentication off.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Token(Option<AsciiMetadataValue>);

pub(crate) struct Cluster {
    members: Vec<Member>,
    /// Counts failures. The member in use is this modulo their number.
    failures: AtomicUsize,
}

struct Member {
    address: String,
    line: Line<Channel>,
    login: Option<Arc<EtcdLogin>>,
    /// Held while logging in, which is costly for etcd.
    token: tokio::sync::Mutex<Option<Token>>,
}

impl Interceptor for Token {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(token) = &self.0 {
            request.metadata_mut().insert("token", token.clone());
        }
        Ok(request)
    }
}

impl Cluster {
    pub(crate) fn new(addresses: Vec<String>, tls: Option<EtcdTls>) -> Result<Self, LedgerError> {
        let login = tls.as_ref().and_then(|tls| tls.login.clone()).map(Arc::new);
        let tls = tls.map(|tls| {
            let config =
                ClientTlsConfig::new().ca_certificate(Certificate::from_pem(tls.authority));
            tls.client.into_iter().fold(config, |config, (certificate, key)| {
                config.identity(Identity::from_pem(certificate, key))
            })
        });
        let endpoint = |address: &str| match &tls {
            Some(tls) => {
                Endpoint::from_shared(format!("https://{address}"))?.tls_config(tls.clone())
            }
            None => Endpoint::from_shared(format!("http://{address}")),
        };
        let member = |address: String| {
            let endpoint = endpoint(&address)
                .map_err(|error| LedgerError::Unavailable(describe(&address, &error)))?
                .connect_timeout(TCP_TIMEOUT)
                .tcp_keepalive(Some(TCP_TIMEOUT))
                .tcp_keepalive_interval(Some(TCP_TIMEOUT));
            let line = Line::new(move || endpoint.connect_lazy());
            Ok(Member { address, line, login: login.clone(), token: None.into() })
        };
        let members: Vec<_> = addresses.into_iter().map(member).collect::<Result<_, _>>()?;
        if members.is_empty() {
            return Err(LedgerError::Unavailable("no etcd endpoint is given".into()));
        }
        Ok(Self { members, failures: AtomicUsize::new(0) })
    }

    /// Tries each member once. A conditional put can be repeated, since at most one try succeeds.
    pub(crate) async fn call<T, F>(&self, request: impl Fn(Kv) -> F) -> Result<T, LedgerError>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let mut errors = Vec::new();
        let first = self.failures.load(Ordering::Relaxed);
        for attempt in first..first + self.members.len() {
            let member = &self.members[attempt % self.members.len()];
            match member.call(&request).await {
                Ok(response) => return Ok(response),
                Err(status) => errors.push(describe(&member.address, &status)),
            }
            self.failures.store(attempt + 1, Ordering::Relaxed);
        }
        errors.sort();
        Err(LedgerError::Unavailable(errors.join("; ")))
    }

    /// Asks only the member in use, and a refusal does not count against it.
    pub(crate) async fn call_one<T, F>(&self, request: impl Fn(Kv) -> F) -> Result<T, Status>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let in_use = self.failures.load(Ordering::Relaxed) % self.members.len();
        self.members[in_use].call(&request).await
    }
}

impl Member {
    async fn call<T, F>(&self, request: &impl Fn(Kv) -> F) -> Result<T, Status>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let exchange = |channel: Channel| async move {
            let send = |token| request(KvClient::with_interceptor(channel.clone(), token));
            let token = self.token(&channel, None).await?;
            let refusal = match send(token.clone()).await {
                Err(status) if self.login.is_some() => status,
                answer => return answer,
            };
            let is_stale = match refusal.code() {
                // It has expired, or etcd has restarted, or its users have changed.
                Code::Unauthenticated | Code::InvalidArgument => true,
                // Authentication has been turned on.
                Code::PermissionDenied => token.0.is_none(),
                _ => false,
            };
            if !is_stale {
                return Err(refusal);
            }
            send(self.token(&channel, Some(token)).await?).await
        };
        let answer = self.line.call(Duration::ZERO, exchange).await;
        answer.ok_or_else(|| Status::deadline_exceeded("no answer"))?.map(Response::into_inner)
    }

    /// Logs in, unless there is a token other than the `stale` one.
    async fn token(&self, channel: &Channel, stale: Option<Token>) -> Result<Token, Status> {
        let Some(EtcdLogin { user, password }) = self.login.as_deref() else {
            return Ok(Token::default());
        };
        let mut kept = self.token.lock().await;
        kept.take_if(|token| Some(&*token) == stale.as_ref());
        if let Some(token) = &*kept {
            return Ok(token.clone());
        }
        let request = AuthenticateRequest { name: user.clone(), password: password.clone() };
        let token = match AuthClient::new(channel.clone()).authenticate(request).await {
            Ok(answer) => {
                let token = answer.into_inner().token.parse();
                Some(token.map_err(|_| Status::internal("its token is garbled"))?)
            }
            // Authentication is off.
            Err(status) if status.code() == Code::FailedPrecondition => None,
            Err(status) if status.code() == Code::InvalidArgument => {
                return Err(Status::unauthenticated(format!(
                    "it refuses the user {user:?}; check etcd_user and etcd_password_file"
                )));
            }
            Err(status) => return Err(status),
        };
        Ok(kept.insert(Token(token)).clone())
    }
}

fn describe(address: &str, error: &(dyn std::error::Error + 'static)) -> String {
    let own = error.downcast_ref::<Status>().filter(|_| error.source().is_none());
    let why = match own.map(Status::message) {
        Some(message) if !message.is_empty() => message.to_owned(),
        _ => rbc_types::root_cause(error),
    };
    format!("etcd at {address}: {why}")
}
