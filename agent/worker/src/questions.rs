//! The worker's answers to the supervisor's questions.

use std::{os::fd::OwnedFd, sync::Arc, time::SystemTime};

use mcpward_engine::{
    Recognition,
    identity::Launch,
    mcp::{Session, sniff},
    policy::ClientVerdict,
    web::Remote,
};
use mcpward_os::{
    ipc::{Answer, Question, ToSupervisor},
    lock,
};
use mcpward_types::program::Program;

use crate::{Worker, http, relayed, stderr::Stderr};

impl Worker {
    pub async fn answer(
        self: Arc<Self>,
        id: u64,
        question: Question,
        bytes: Vec<u8>,
        stderr: Option<OwnedFd>,
    ) {
        let (answer, line) = self.decide(question, &bytes);
        if let Some(line) = line {
            Stderr::new(stderr).line(&line).await;
        }
        self.supervisor.tell(&ToSupervisor::Answer { id, answer });
    }

    /// Also returns a line for the user.
    fn decide(&self, question: Question, bytes: &[u8]) -> (Answer, Option<String>) {
        let (policy, now) = (self.hub.policy(), SystemTime::now());
        let (mut session, verdict);
        match question {
            Question::Sniff => return (Answer::Sniffed(sniff(bytes)), None),
            Question::Client { launch, program } => {
                return (self.recognise(&launch, &program), None);
            }
            Question::Review { caller, connections } => {
                let (doomed, line) = http::review(&self.web, caller, &connections);
                return (Answer::Cut(doomed), line);
            }
            Question::Launch { identity, has_channel } => {
                let launch = identity.chain.last().filter(|_| has_channel);
                let known = launch
                    .map_or(Recognition::Unknown, |launch| lock(&self.known).recognise(launch));
                session = self.hub.session(identity);
                verdict = session.judge_launch(&policy, known, now);
            }
            Question::Running { identity } => {
                let known = identity
                    .chain
                    .iter()
                    .any(|launch| lock(&self.known).recognise(launch) != Recognition::Unknown);
                session = self.hub.session(identity);
                // Its whole chain is there, so no exception can come to match later.
                verdict = session.judge_launch(
                    &policy,
                    if known { Recognition::Answered } else { Recognition::Unknown },
                    now,
                );
                if known {
                    session.sighted(now);
                }
            }
            Question::Unreachable { identity, address, why } => {
                let remote = address.map(|address| Remote::opaque(relayed::locate(address)));
                let server = remote
                    .into_iter()
                    .fold(self.hub.server(identity), |server, remote| server.at(remote));
                session = Session::new(server, self.hub.events.shared.clone());
                verdict = session.judge_unreachable(&policy, &why, now);
            }
        }
        self.hub.events.extend(session.take_events());
        verdict.end.map_or((Answer::Release, None), |end| (Answer::Kill, Some(end.reason)))
    }

    fn recognise(&self, launch: &Launch, program: &Program) -> Answer {
        let history = &self.web.history;
        match self.hub.policy().recognise_client(
            launch,
            program,
            history.has_called(launch.uid, &program.file),
        ) {
            ClientVerdict::Client(evidence) => Answer::Client(evidence),
            ClientVerdict::Excepted(evidence) => Answer::ExceptedClient(evidence),
            ClientVerdict::NoClient { is_certain } => Answer::NoClient {
                is_certain: is_certain && !history.has_anyone_called(&program.file),
            },
        }
    }
}
