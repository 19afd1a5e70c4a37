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

use crate::{Worker, http, relayed, stderr::Stderr, stdio::stand_in};

struct Decision {
    answer: Answer,
    /// For the user.
    line: Option<String>,
    /// The session of a server that is denied.
    ended: Option<Session>,
}

impl From<Answer> for Decision {
    fn from(answer: Answer) -> Self {
        Self { answer, line: None, ended: None }
    }
}

impl Worker {
    pub async fn answer(
        self: Arc<Self>,
        id: u64,
        question: Question,
        bytes: Vec<u8>,
        descriptors: Vec<OwnedFd>,
    ) {
        let mut descriptors = descriptors.into_iter();
        let has_channel = matches!(question, Question::Launch { has_channel: true, .. });
        let channel = has_channel.then(|| descriptors.next().zip(descriptors.next())).flatten();
        let Decision { answer, line, ended } = self.decide(question, &bytes);
        if let Some(line) = line {
            Stderr::new(descriptors.next()).line(&line).await;
        }
        drop(descriptors);
        self.supervisor.tell(&ToSupervisor::Answer { id, answer });
        if let Some((session, (stdin, stdout))) = ended.zip(channel) {
            stand_in(session, &self.hub.policy(), stdin, stdout).await;
        }
    }

    fn decide(&self, question: Question, bytes: &[u8]) -> Decision {
        let (policy, now) = (self.hub.policy(), SystemTime::now());
        let (mut session, verdict);
        match question {
            Question::Sniff => return Answer::Sniffed(sniff(bytes)).into(),
            Question::Client { launch, program } => {
                return self.recognise(&launch, &program).into();
            }
            Question::Review { caller, connections } => {
                let (doomed, line) = http::review(&self.web, caller, &connections);
                return Decision { answer: Answer::Cut(doomed), line, ended: None };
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
        verdict.end.map_or(Answer::Release.into(), |end| Decision {
            answer: Answer::Kill,
            line: Some(end.reason),
            ended: Some(session),
        })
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
