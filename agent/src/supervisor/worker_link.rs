//! The supervisor's side of its connection to the worker.

use std::{
    collections::HashMap,
    io,
    os::{
        fd::{BorrowedFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    path::Path,
    process::{Child, Command, Stdio},
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
        mpsc,
    },
    time::Duration,
};

use crate::{
    lock,
    protocol::{self, Answer, GapCause, Question, Receiver, Sender, ToSupervisor, ToWorker},
};

/// How long the worker gets to take a message or answer a question.
const TIMEOUT: Duration = Duration::from_secs(10);

pub struct WorkerLink {
    sender: Sender<ToWorker>,
    asked: Mutex<HashMap<u64, mpsc::Sender<Answer>>>,
    next_question: AtomicU64,
}

/// This very executable, with one of its hidden subcommands.
pub fn helper(subcommand: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("mcpward").arg(subcommand).stdout(Stdio::null());
    command
}

impl WorkerLink {
    pub fn spawn(state: &Path) -> io::Result<(Self, Receiver<ToSupervisor>, Child)> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_write_timeout(Some(TIMEOUT))?;
        let child = helper("worker").arg(state).stdin(OwnedFd::from(theirs)).spawn()?;
        let (sender, receiver) = protocol::split(ours)?;
        Ok((
            Self { sender, asked: Mutex::default(), next_question: AtomicU64::new(0) },
            receiver,
            child,
        ))
    }

    pub fn send(
        &self,
        message: &ToWorker,
        bytes: &[u8],
        descriptors: &[BorrowedFd],
    ) -> io::Result<()> {
        self.sender.send(message, bytes, descriptors)
    }

    pub fn tell(&self, message: &ToWorker) {
        self.sender.tell(message);
    }

    pub fn gap(&self, cause: GapCause, description: String, count: u64) {
        self.tell(&ToWorker::Gap { cause, description, count });
    }

    /// `None` if the worker did not answer in time.
    pub fn ask(
        &self,
        question: Question,
        bytes: &[u8],
        stderr: Option<BorrowedFd>,
    ) -> Option<Answer> {
        let id = self.next_question.fetch_add(1, Ordering::Relaxed);
        let (sender, receiver) = mpsc::channel();
        lock(&self.asked).insert(id, sender);
        let sent = self.send(&ToWorker::Ask { id, question }, bytes, stderr.as_slice());
        let answer = sent.ok().and_then(|()| receiver.recv_timeout(TIMEOUT).ok());
        lock(&self.asked).remove(&id);
        answer
    }

    pub fn answered(&self, id: u64, answer: Answer) {
        if let Some(asker) = lock(&self.asked).remove(&id) {
            let _ = asker.send(answer);
        }
    }

    /// Fails every open question, once the worker is gone.
    pub fn abandon_questions(&self) {
        lock(&self.asked).clear();
    }
}
