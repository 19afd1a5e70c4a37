//! Takes denied tools, resources and prompts out of results.

use std::{collections::HashMap, ops::Range};

use super::{Turn, envelope::Stop};
use crate::{
    checks::{Effect, Subject, Violation},
    json::{Edits, Fault, Value},
    mcp::Kind,
};

/// How long a client may cache a result that policy shaped.
const MAX_TTL_MS: f64 = 10_000.0;

type Paths = &'static [&'static [&'static str]];

/// Each array that can name something denied, and where in an item the name may be.
const LISTS: [(&str, Kind, Paths); 8] = [
    ("tools", Kind::Tool, &[&["name"]]),
    ("prompts", Kind::Prompt, &[&["name"]]),
    ("resources", Kind::Resource, &[&["uri"]]),
    ("resourceTemplates", Kind::Resource, &[&["uriTemplate"]]),
    ("skills", Kind::Resource, &[&["uri"]]),
    ("contents", Kind::Resource, &[&["uri"]]),
    ("content", Kind::Resource, &[&["uri"], &["resource", "uri"]]),
    ("messages", Kind::Resource, &[&["content", "uri"], &["content", "resource", "uri"]]),
];

impl Turn<'_> {
    /// Goes by the result's shape alone, so no trick with ids gets a list past.
    pub(super) fn filter_lists(&mut self, result: Value, edits: &mut Edits) -> Result<(), Stop> {
        let mut filtered = false;
        for (key, kind, paths) in LISTS {
            let Some(list) = result.get(key)? else {
                continue;
            };
            let items = names(list, paths)?;
            let mut violations = self.examine_items(key, list, edits)?;
            if !items.is_empty() {
                violations.extend(
                    self.policy.inspect(
                        &Subject::Listing { kind, key, items: &items },
                        &self.session.server,
                    ),
                );
            }
            if kind == Kind::Tool && self.session.is_proven() {
                violations.extend(self.compare_with_pins(list)?);
            }
            let mut unwanted = Vec::new();
            for violation in violations.iter().filter(|violation| violation.enforced) {
                if let Effect::Remove(indices) = &violation.finding.effect {
                    unwanted.extend_from_slice(indices);
                }
            }
            self.record(violations)?;
            if !unwanted.is_empty() {
                unwanted.sort_unstable();
                unwanted.dedup();
                edits.remove_items(list, &unwanted);
                filtered = true;
            }
        }
        // A task's `result` comes here by itself.
        let is_left = |(key, member): &(&str, Value)| {
            !(matches!(*key, "requestState" | "nextCursor")
                || (*key == "result" && member.is_object())
                || (member.is_array() && LISTS.iter().any(|(list, ..)| list == key)))
        };
        for (key, member) in result.entries().filter(|_| self.policy.scans()).filter(is_left) {
            self.scan_member(key, member, edits)?;
        }
        if filtered {
            limit_caching(result, edits)?;
        }
        Ok(())
    }

    fn compare_with_pins(&self, tools: Value) -> Result<Vec<Violation>, Fault> {
        let (pins, server) = (&self.session.shared.pins, &self.session.server);
        let mut violations = Vec::<Violation>::new();
        // A diff can be far longer than its item, so a name that is repeated gets no second one.
        let mut changed = HashMap::<_, Range<usize>>::new();
        for (index, tool) in tools.items().enumerate() {
            let Some(name) = tool.text(&["name"])? else { continue };
            if let Some(earlier) = changed.get(name) {
                for violation in &mut violations[earlier.clone()] {
                    if let Effect::Remove(indices) = &mut violation.finding.effect {
                        indices.push(index);
                    }
                }
            } else if let Some(diff) = pins.offer(server.pin_key(name), tool.raw()) {
                let subject = Subject::ChangedTool { name, diff: &diff, index: Some(index) };
                let first = violations.len();
                violations.extend(self.policy.inspect(&subject, server));
                changed.insert(name, first..violations.len());
            }
        }
        Ok(violations)
    }
}

fn names<'a>(list: Value<'a>, paths: Paths) -> Result<Vec<(usize, &'a str)>, Fault> {
    let mut names = Vec::new();
    for (index, item) in list.items().enumerate() {
        for path in paths {
            names.extend(item.text(path)?.map(|name| (index, name)));
        }
    }
    Ok(names)
}

fn limit_caching(result: Value, edits: &mut Edits) -> Result<(), Fault> {
    if let Some(scope) = result.get("cacheScope")? {
        edits.replace(scope, "\"private\"");
    }
    if let Some(ttl) = result.get("ttlMs")?
        && ttl.raw().parse().is_ok_and(|ttl: f64| ttl > MAX_TTL_MS)
    {
        edits.replace(ttl, MAX_TTL_MS.to_string());
    }
    Ok(())
}
