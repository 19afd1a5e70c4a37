//! The content guard, through `mcpward api` and on live traffic.

mod api;
mod live;
mod measures;

use serde_json::{Value, json};

use crate::support::*;

struct Api {
    scene: Scene,
    service: Listener,
}

impl Api {
    fn start() -> Self {
        Self::with(Scene::new(""), "")
    }

    fn with(scene: Scene, flags: &str) -> Self {
        let talk = scene.start(&format!("mcpward api --listen 127.0.0.1:0 {flags}"));
        talk.await_stderr("\n");
        let port = talk.stderr().trim().rsplit(':').next().unwrap().parse().unwrap();
        Self { scene, service: Listener { talk, port } }
    }

    /// The status and the envelope.
    fn post(&self, route: &str, flags: &str, body: &str) -> (u64, Value) {
        self.scene.write("body", body);
        let lines = self
            .scene
            .run(&format!(
                "{} {flags} -w '\\n%{{http_code}}'",
                curl(&self.service.url(route), "@body")
            ))
            .json_lines();
        (lines[1].as_u64().unwrap(), lines[0].clone())
    }

    fn data(&self, route: &str, body: &Value) -> Value {
        let (status, envelope) = self.post(route, "", &body.to_string());
        assert_eq!((status, &envelope["ok"]), (200, &json!(true)), "{body}: {envelope}");
        envelope["data"].clone()
    }
}

/// Whether `whole` has all that `part` has.
fn includes(whole: &Value, part: &Value) -> bool {
    match (whole, part) {
        (_, Value::Object(members)) => {
            members.iter().all(|(key, value)| includes(&whole[key], value))
        }
        (Value::Array(all), Value::Array(some)) => {
            all.len() == some.len()
                && all.iter().zip(some).all(|(whole, part)| includes(whole, part))
        }
        _ => whole == part,
    }
}

/// Each request of the reference's examples, with the data of its response.
fn examples() -> Vec<(Value, Value)> {
    let seed = shared("seeds/003_68ff0aaebeaa21cf.txt").unwrap_or_default();
    let first = |text: &str| {
        serde_json::Deserializer::from_str(text).into_iter::<Value>().next().unwrap().unwrap()
    };
    let pairs: Vec<_> = seed
        .split("Request:")
        .skip(1)
        .map(|text| (first(text), first(text.split_once("Response:").unwrap().1)["data"].take()))
        .collect();
    assert!(seed.is_empty() || pairs.len() == 10);
    pairs
}

fn rows(file: &str) -> Vec<Value> {
    shared(&format!("data/{file}"))
        .iter()
        .flat_map(|text| text.lines())
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}
