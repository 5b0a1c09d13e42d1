//! The control socket: one line of JSON in, one line of JSON out, and for bulk work then frames.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc::Sender;

use crate::instance::Instance;
use crate::request::{self, AnyRequest, Attach, Grow, Recover, Request, Scrubbed, Takeover};
use crate::{filler, relay};

const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: u64 = 4096;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
pub(crate) const RESTARTING: &str = "another restart is under way; see `rbc status`";

/// A connection that asks for a restart goes to `restarts`, if that has room.
pub(crate) async fn serve(
    listener: Arc<UnixListener>,
    instance: Arc<Instance>,
    restarts: Sender<UnixStream>,
) {
    let converse = |socket| answer(socket, instance.clone(), restarts.clone());
    rbc_types::serve_connections(MAX_CONNECTIONS, || listener.accept(), converse).await;
}

async fn answer(
    mut socket: UnixStream,
    instance: Arc<Instance>,
    restarts: Sender<UnixStream>,
) -> io::Result<()> {
    let mut line = String::new();
    let mut reader = tokio::io::BufReader::new((&mut socket).take(MAX_REQUEST_BYTES));
    tokio::time::timeout(REQUEST_TIMEOUT, reader.read_line(&mut line)).await??;
    let reply = match serde_json::from_str(&line) {
        Ok(AnyRequest::SnapshotOrder(order)) => match instance.node().cloned() {
            Ok(node) => {
                return go_on(&instance, socket, |socket| relay::serve(node, order, socket)).await;
            }
            Err(error) => Err(error),
        },
        Ok(AnyRequest::Fill) => match instance.begin_fill().await {
            Ok((fill, _closed)) => {
                return go_on(&instance, socket, |socket| filler::serve(fill, socket)).await;
            }
            Err(error) => Err(error),
        },
        Ok(AnyRequest::Restart) => match restarts.try_reserve() {
            Ok(room) => {
                room.send(socket);
                return Ok(());
            }
            Err(_) => Err(RESTARTING.into()),
        },
        Ok(request) => handle(&instance, request).await,
        Err(error) => Err(format!(
            "the running node does not know this request ({error}); stop it, and start it with this version of rbc"
        )),
    };
    send(&mut socket, reply).await
}

pub(crate) async fn send(socket: &mut UnixStream, reply: Result<Value, String>) -> io::Result<()> {
    socket.write_all(format!("{}\n", serde_json::to_string(&reply)?).as_bytes()).await
}

/// Accepts a request that frames follow. They are bulk work, which another thread does.
async fn go_on<F: Future<Output = ()> + Send + 'static>(
    instance: &Instance,
    mut socket: UnixStream,
    serve: impl FnOnce(UnixStream) -> F + Send + 'static,
) -> io::Result<()> {
    let thread = instance.bulk_thread()?;
    send(&mut socket, Ok(Value::Null)).await?;
    let socket = socket.into_std()?;
    let served = thread.spawn(async move {
        serve(socket.try_into()?).await;
        Ok(())
    });
    served.await?
}

async fn handle(instance: &Arc<Instance>, request: AnyRequest) -> Result<Value, String> {
    match request {
        AnyRequest::Status => reply::<request::Status>(instance.status().await),
        AnyRequest::Detach => instance.detach().await.and_then(reply::<request::Detach>),
        AnyRequest::Attach(it) => instance.attach(it.takeover, it.via).and_then(reply::<Attach>),
        AnyRequest::Takeover(it) => {
            instance.set_takeover(it.wanted);
            reply::<Takeover>(())
        }
        AnyRequest::Switchover(it) => {
            reply::<request::Switchover>(instance.node()?.switch_over(it.to).await?)
        }
        AnyRequest::PrimaryUser => {
            reply::<request::PrimaryUser>(instance.node()?.primary_user().await)
        }
        AnyRequest::Reserve(it) => reply::<request::Reserve>(instance.reserve(&it.holder).await?),
        AnyRequest::IsBlank => reply::<request::IsBlank>(instance.node()?.is_blank().await?),
        AnyRequest::Scrub => match instance.node()?.scrub().await {
            Ok(damaged) => reply::<request::Scrub>(Scrubbed(damaged)),
            Err(error) => Err(format!("cannot scrub: {error}")),
        },
        AnyRequest::Recover(Recover { token, terms }) => reply::<Recover>(match token {
            None => instance.node()?.outage(&terms).await?,
            Some(token) => instance.node()?.accept_rollback(&terms, &token).await?,
        }),
        AnyRequest::Grow(it) => reply::<Grow>(instance.grow(it.blocks).await?),
        AnyRequest::SnapshotOrder(_) | AnyRequest::Fill | AnyRequest::Restart => {
            Err("it needs its connection".into())
        }
    }
}

fn reply<R: Request>(reply: R::Reply) -> Result<Value, String> {
    serde_json::to_value(reply).map_err(|error| error.to_string())
}
