//! Changes to a parsed message that leave every other byte as it was.

use std::ops::Range;

use super::Value;

#[derive(Default)]
pub(crate) struct Edits(Vec<(Range<usize>, String)>);

impl Edits {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn replace(&mut self, value: Value, with: impl Into<String>) {
        self.0.push((value.span(), with.into()));
    }

    /// Puts a string in the place of a key or a value.
    pub fn rewrite(&mut self, span: Range<usize>, text: &str) {
        self.0.push((span, serde_json::Value::from(text).to_string()));
    }

    /// Removes the items of `array` whose indices are in the sorted list `unwanted`.
    pub fn remove_items(&mut self, array: Value, unwanted: &[usize]) {
        let kept: Vec<_> = (array.items().enumerate())
            .filter(|(index, _)| unwanted.binary_search(index).is_err())
            .map(|(_, item)| item.raw())
            .collect();
        self.replace(array, format!("[{}]", kept.join(",")));
    }

    /// The text of `whole` with the edits made. They lie within it and do not overlap.
    pub fn apply(mut self, whole: Value) -> String {
        self.0.sort_by_key(|(span, _)| span.start);
        let text = whole.document.text;
        let mut edited = String::with_capacity(whole.span().len());
        let mut position = whole.span().start;
        for (span, replacement) in self.0 {
            edited.push_str(text.get(position..span.start).unwrap_or_default());
            edited.push_str(&replacement);
            position = span.end;
        }
        edited + text.get(position..whole.span().end).unwrap_or_default()
    }
}
