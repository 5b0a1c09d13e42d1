//! A snapshot's way from the node to the store, through `rbc snapshot create`.
//!
//! The node has the key, and no way to the store. The command has the store's credentials, and sees only ciphertext.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::{TryStreamExt, stream};
use rbc_node::{Node, SnapshotOrder, SnapshotProgress};
use rbc_snapshot::{Objects, SnapshotError};
use rbc_types::{Mutex, SnapshotId};
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;
use tokio::sync::{mpsc, oneshot};

use crate::connect::converse;
use crate::frames::{self, Incoming, Outgoing};
use crate::run_dir::RunDir;

/// Longer than the command gives the store, so this ends only the wait for one that is paused.
const PATIENCE: Duration = Duration::from_secs(200);
/// More than a snapshot asks at once.
const CALLS: usize = 64;

#[derive(Serialize, Deserialize)]
enum FromNode {
    Call(u64, Call),
    Progress(SnapshotProgress),
    End(Result<SnapshotId, String>),
}

#[derive(Serialize, Deserialize)]
enum Call {
    Put(String),
    Get(String, Range<u64>),
    Size(String),
    List(String),
    Delete(String),
    Clear(String),
}

#[derive(Default, Serialize, Deserialize)]
struct Answer {
    /// Of the object, or of what the frame has of it. `None` if there is no such object.
    size: Option<u64>,
    listed: Vec<(String, u64)>,
}

type Answered = Result<(Answer, Bytes), String>;

/// The store, as the node reaches it.
struct Relayed {
    frames: mpsc::Sender<(FromNode, Bytes)>,
    waiting: Mutex<BTreeMap<u64, oneshot::Sender<Answered>>>,
    calls: AtomicU64,
}

/// The node's side. If the command goes, the snapshot is dropped.
pub(crate) async fn serve(node: Arc<Node>, order: SnapshotOrder, socket: UnixStream) {
    let ((incoming, outgoing), (frames, queue)) = (frames::split(socket), mpsc::channel(CALLS));
    let relayed = Arc::new(Relayed { frames, waiting: Mutex::default(), calls: 0.into() });
    let report = |progress| {
        if relayed.frames.capacity() == CALLS {
            relayed.frames.try_send((FromNode::Progress(progress), Bytes::new())).ok();
        }
    };
    let take = async {
        let taken = node.snapshot(relayed.clone(), order, report).await;
        let taken = taken
            .map(|it| it.name().id)
            .inspect_err(|why| tracing::warn!(event = "snapshot_failed", "no snapshot: {why}"));
        relayed.frames.send((FromNode::End(taken), Bytes::new())).await.ok();
        // The command hangs up once it has read that.
        tokio::time::sleep(PATIENCE).await;
    };
    tokio::select! {
        () = take => {}
        _ = send_all(queue, outgoing) => {}
        _ = relayed.hear_answers(incoming) => {}
    }
}

async fn send_all(
    mut queue: mpsc::Receiver<(impl Serialize, Bytes)>,
    mut outgoing: Outgoing,
) -> io::Result<()> {
    while let Some((head, body)) = queue.recv().await {
        outgoing.send(&head, &body).await?;
    }
    Ok(())
}

impl Relayed {
    async fn hear_answers(&self, mut incoming: Incoming) -> io::Result<()> {
        loop {
            let ((number, answer), length): ((u64, Result<_, _>), _) = incoming.head().await?;
            let body = incoming.body(length).await?.into();
            let caller = self.waiting.lock().remove(&number);
            caller.map(|caller| caller.send(answer.map(|answer| (answer, body))));
        }
    }

    async fn call(&self, call: Call, body: Bytes) -> Result<(Answer, Bytes), SnapshotError> {
        let (number, (caller, answer)) =
            (self.calls.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        self.waiting.lock().insert(number, caller);
        let answered = tokio::time::timeout(PATIENCE, async {
            self.frames.send((FromNode::Call(number, call), body)).await.ok()?;
            answer.await.ok()
        });
        let silence = || Err("the command that reaches it does not answer".to_owned());
        answered.await.ok().flatten().unwrap_or_else(silence).map_err(SnapshotError::Store)
    }

    async fn ask(&self, call: Call) -> Result<Answer, SnapshotError> {
        Ok(self.call(call, Bytes::new()).await?.0)
    }
}

#[async_trait]
impl Objects for Relayed {
    async fn put(&self, name: &str, bytes: Bytes) -> Result<(), SnapshotError> {
        self.call(Call::Put(name.into()), bytes).await.map(drop)
    }

    async fn get(&self, name: &str, range: Range<u64>) -> Result<Option<Bytes>, SnapshotError> {
        let (answer, bytes) = self.call(Call::Get(name.into(), range), Bytes::new()).await?;
        Ok(answer.size.map(|_| bytes))
    }

    async fn size(&self, name: &str) -> Result<Option<u64>, SnapshotError> {
        Ok(self.ask(Call::Size(name.into())).await?.size)
    }

    async fn list(&self, folder: &str) -> Result<Vec<(String, u64)>, SnapshotError> {
        Ok(self.ask(Call::List(folder.into())).await?.listed)
    }

    async fn delete(&self, name: &str) -> Result<(), SnapshotError> {
        self.ask(Call::Delete(name.into())).await.map(drop)
    }

    async fn clear(&self, folder: &str) -> Result<(), SnapshotError> {
        self.ask(Call::Clear(folder.into())).await.map(drop)
    }
}

/// The command's side: has the node in `run_dir` take a snapshot into `objects`. The outer error
/// means that the node has not answered.
pub async fn take_snapshot(
    run_dir: &RunDir,
    order: SnapshotOrder,
    objects: &dyn Objects,
    show: impl Fn(SnapshotProgress),
) -> io::Result<Result<SnapshotId, String>> {
    let (incoming, outgoing) = match converse(run_dir, order).await? {
        Ok(halves) => halves,
        Err(refusal) => return Ok(Err(refusal)),
    };
    let ((answers, queue), (end, mut ended)) = (mpsc::channel(CALLS), mpsc::channel(1));
    let frames = stream::try_unfold(incoming, |mut incoming| async move {
        let (head, length) = incoming.head().await?;
        io::Result::Ok(Some(((head, incoming.body(length).await?), incoming)))
    });
    let obey = frames.try_for_each_concurrent(CALLS, async |(head, body): (_, Vec<u8>)| {
        match head {
            FromNode::Progress(progress) => show(progress),
            FromNode::End(taken) => drop(end.send(taken).await),
            FromNode::Call(number, call) => {
                let (answer, body) = match carry_out(objects, call, body.into()).await {
                    Ok((answer, body)) => (Ok(answer), body),
                    Err(SnapshotError::Store(why)) => (Err(why), Bytes::new()),
                    Err(other) => (Err(other.to_string()), Bytes::new()),
                };
                answers.send(((number, answer), body)).await.ok();
            }
        }
        Ok(())
    });
    let broken = tokio::select! {
        biased;
        Some(taken) = ended.recv() => return Ok(taken),
        broken = obey => broken,
        broken = send_all(queue, outgoing) => broken,
    };
    ended.try_recv().map_err(|_| broken.err().unwrap_or(io::ErrorKind::UnexpectedEof.into()))
}

async fn carry_out(
    objects: &dyn Objects,
    call: Call,
    body: Bytes,
) -> Result<(Answer, Bytes), SnapshotError> {
    let (mut answer, mut got) = (Answer::default(), None);
    match call {
        Call::Put(name) => objects.put(&name, body).await?,
        Call::Get(name, range) => {
            got = objects.get(&name, range).await?;
            answer.size = got.as_ref().map(|bytes| bytes.len() as u64);
        }
        Call::Size(name) => answer.size = objects.size(&name).await?,
        Call::List(folder) => answer.listed = objects.list(&folder).await?,
        Call::Delete(name) => objects.delete(&name).await?,
        Call::Clear(folder) => objects.clear(&folder).await?,
    }
    Ok((answer, got.unwrap_or_default()))
}
