//! Events as OTLP logs. The SDK's batch processor drops records without saying how many, so the
//! exporter is driven from here.

use std::{
    env,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Result, bail};
use mcpward_engine::event::{Event, Record, Severity};
use opentelemetry::{
    InstrumentationScope,
    logs::{self, AnyValue, LogRecord, Logger, LoggerProvider},
};
use opentelemetry_otlp::{LogExporter, Protocol, WithExportConfig, WithTonicConfig};
use opentelemetry_sdk::{
    Resource,
    logs::{LogBatch, LogExporter as _, SdkLogRecord, SdkLogger, SdkLoggerProvider},
};
use serde_json::Value;
use tokio::{runtime::Runtime, sync::mpsc, task::JoinHandle};
use tonic::transport::ClientTlsConfig;

use super::{Events, SCOPE};

const MAX_QUEUED: usize = 16 * 1024;
/// Keeps a request well under the 4 MiB that a gRPC server takes by default.
const MAX_BATCH: usize = 256;
const FLUSH: Duration = Duration::from_secs(2);

pub struct Exporter {
    runtime: Runtime,
    queue: mpsc::Sender<Record>,
    task: JoinHandle<()>,
    tally: Arc<Tally>,
}

struct Tally {
    events: Arc<Events>,
    /// Offered, and neither delivered nor given up.
    pending: AtomicU64,
    /// Given up, and not reported yet.
    lost: AtomicU64,
}

impl Tally {
    fn gap(&self) -> Option<Event> {
        let lost = self.lost.swap(0, Relaxed);
        (lost > 0).then(|| {
            self.events.gap_event("otlp", "events did not reach the OTLP collector".into(), lost)
        })
    }
}

/// The setting for logs, or else the general one.
fn setting(name: &str) -> Option<String> {
    let names = [format!("OTEL_EXPORTER_OTLP_LOGS_{name}"), format!("OTEL_EXPORTER_OTLP_{name}")];
    names.iter().find_map(|name| env::var(name).ok().filter(|value| !value.trim().is_empty()))
}

fn is_wanted() -> bool {
    let lists = |name, word: &str| {
        env::var(name)
            .is_ok_and(|value| value.split(',').any(|item| item.trim().eq_ignore_ascii_case(word)))
    };
    let asked = setting("ENDPOINT").is_some() || lists("OTEL_LOGS_EXPORTER", "otlp");
    asked && !lists("OTEL_LOGS_EXPORTER", "none") && !lists("OTEL_SDK_DISABLED", "true")
}

impl Exporter {
    pub fn from_environment(events: &Arc<Events>, resource: Resource) -> Option<Self> {
        let started = is_wanted().then(|| Self::start(events.clone(), resource))?;
        let report = |error: &anyhow::Error| {
            let description =
                format!("OTLP export is off, because its settings are unusable: {error:#}");
            tracing::error!("{description}");
            events.gap("otlp", description, 1);
        };
        started.inspect_err(report).ok()
    }

    fn start(events: Arc<Events>, resource: Resource) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("otlp")
            .enable_all()
            .build()?;
        let mut exporter = runtime.block_on(async { exporter() })?;
        exporter.set_resource(&resource);
        let (queue, queued) = mpsc::channel(MAX_QUEUED);
        let tally = Arc::new(Tally { events, pending: 0.into(), lost: 0.into() });
        let task = runtime.spawn(export(exporter, queued, tally.clone()));
        Ok(Self { runtime, queue, task, tally })
    }

    pub fn offer(&self, records: &[Record]) {
        for record in records {
            match self.queue.try_reserve() {
                Ok(slot) => {
                    self.tally.pending.fetch_add(1, Relaxed);
                    slot.send(record.clone());
                }
                Err(_) => drop(self.tally.lost.fetch_add(1, Relaxed)),
            }
        }
    }

    /// Sends what is queued. Returns the event that tells of what never arrived.
    pub fn finish(self) -> Option<Event> {
        drop(self.queue);
        let _ = self.runtime.block_on(async { tokio::time::timeout(FLUSH, self.task).await });
        self.runtime.shutdown_background();
        self.tally.lost.fetch_add(self.tally.pending.load(Relaxed), Relaxed);
        self.tally.gap()
    }
}

fn exporter() -> Result<LogExporter> {
    let builder = LogExporter::builder();
    let has_tls = setting("ENDPOINT").is_some_and(|endpoint| !endpoint.starts_with("http://"));
    Ok(match setting("PROTOCOL").map(|protocol| protocol.trim().to_lowercase()).as_deref() {
        // Left to itself the crate would choose JSON, against the specification.
        None | Some("http/protobuf") => {
            builder.with_http().with_protocol(Protocol::HttpBinary).build()?
        }
        Some("http/json") => builder.with_http().with_protocol(Protocol::HttpJson).build()?,
        // And its gRPC client would trust no root at all.
        Some("grpc") if has_tls => builder
            .with_tonic()
            .with_tls_config(ClientTlsConfig::new().with_native_roots())
            .build()?,
        Some("grpc") => builder.with_tonic().build()?,
        Some(other) => bail!("the protocol {other:?} is none of http/protobuf, http/json and grpc"),
    })
}

async fn export(exporter: LogExporter, mut queued: mpsc::Receiver<Record>, tally: Arc<Tally>) {
    let scope = InstrumentationScope::builder(SCOPE).build();
    let logger = SdkLoggerProvider::builder().build().logger(SCOPE);
    let (mut batch, mut failing) = (Vec::new(), false);
    while queued.recv_many(&mut batch, MAX_BATCH).await > 0 {
        let logs: Vec<_> = batch.drain(..).map(|record| log_record(&logger, record)).collect();
        let scoped: Vec<_> = logs.iter().map(|log| (log, &scope)).collect();
        let result = exporter.export(LogBatch::new(&scoped)).await;
        tally.pending.fetch_sub(logs.len() as u64, Relaxed);
        match &result {
            // Only now can the collector hear of its own gap.
            Ok(()) if !queued.is_closed() => tally.events.extend(tally.gap().into_iter()),
            Ok(()) => {}
            Err(error) => {
                tally.lost.fetch_add(logs.len() as u64, Relaxed);
                if !failing {
                    tracing::warn!("cannot export events by OTLP: {error}");
                }
            }
        }
        failing = result.is_err();
    }
}

fn log_record(logger: &SdkLogger, record: Record) -> SdkLogRecord {
    let mut log = logger.create_log_record();
    log.set_event_name(record.name);
    log.set_timestamp(record.time);
    log.set_observed_timestamp(record.time);
    log.set_severity_text(record.severity.text());
    log.set_severity_number(match record.severity {
        Severity::Info => logs::Severity::Info,
        Severity::Warn => logs::Severity::Warn,
        Severity::Error => logs::Severity::Error,
    });
    log.set_body(any_value(record.body));
    log.add_attributes(record.attributes.into_iter().map(|(key, value)| (key, any_value(value))));
    log
}

fn any_value(value: Value) -> AnyValue {
    match value {
        Value::Null => "".into(),
        Value::Bool(flag) => flag.into(),
        Value::Number(number) => {
            number.as_i64().map_or_else(|| number.as_f64().unwrap_or_default().into(), Into::into)
        }
        Value::String(text) => text.into(),
        Value::Array(items) => items.into_iter().map(any_value).collect(),
        Value::Object(members) => {
            members.into_iter().map(|(key, value)| (key, any_value(value))).collect()
        }
    }
}
