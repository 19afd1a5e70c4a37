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

    /// Puts JSON in the place of a key or a value.
    pub fn rewrite(&mut self, span: Range<usize>, json: String) {
        self.0.push((span, json));
    }

    /// Removes the items of `array` whose indices are in the sorted list `unwanted`.
    pub fn remove_items(&mut self, array: Value, unwanted: &[usize]) {
        let (mut items, mut previous_end, mut has_kept) =
            (array.items().enumerate().peekable(), 0, false);
        while let Some((index, item)) = items.next() {
            let (span, is_kept) = (item.span(), unwanted.binary_search(&index).is_err());
            // Each goes with one comma: the one before it, once there is an item before it.
            let end =
                items.peek().filter(|_| !has_kept).map_or(span.end, |(_, next)| next.span().start);
            self.0.extend(
                (!is_kept).then(|| {
                    (if has_kept { previous_end } else { span.start }..end, String::new())
                }),
            );
            (previous_end, has_kept) = (span.end, has_kept || is_kept);
        }
    }

    /// The text of `whole` with the edits made. One that lies within another, or repeats it, is left out.
    pub fn apply(mut self, whole: Value) -> String {
        self.0.sort_by_key(|(span, text)| {
            (span.start, std::cmp::Reverse(span.end), !text.is_empty())
        });
        let text = whole.document.text;
        let mut edited = String::with_capacity(whole.span().len());
        let mut position = whole.span().start;
        for (span, replacement) in self.0 {
            if span.start < position {
                continue;
            }
            edited.push_str(text.get(position..span.start).unwrap_or_default());
            edited.push_str(&replacement);
            position = span.end;
        }
        edited + text.get(position..whole.span().end).unwrap_or_default()
    }
}
