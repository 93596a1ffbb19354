//! Laying text out for a terminal.

use console::{Alignment, Term, measure_text_width, pad_str, style};
use engine::time::between;
use itertools::Itertools;
use jiff::Timestamp;

use crate::inspect::{Detail, Subject};

#[derive(Default)]
pub struct Page {
    text: String,
    /// Whether objects are named with their namespaces.
    namespaces: bool,
}

impl Page {
    pub fn new(namespaces: bool) -> Self {
        Self { text: String::new(), namespaces }
    }

    pub fn finish(self) -> String {
        self.text
    }

    pub fn line(&mut self, line: impl AsRef<str>) {
        self.text.extend([line.as_ref().trim_end(), "\n"]);
    }

    /// Adds an empty line between two sections, unless there is one already.
    pub fn gap(&mut self) {
        if !self.text.is_empty() && !self.text.ends_with("\n\n") {
            self.line("");
        }
    }

    /// Adds the `text`, which may be untrusted, wrapped with a hanging indent beside the `label`.
    pub fn wrap(&mut self, label: &str, text: &str) {
        let width = Term::stdout().size_checked().map_or(80, |(_, columns)| usize::from(columns).clamp(40, 120));
        let indent = measure_text_width(label);
        // Words are never split, so that names can be copied.
        let options = textwrap::Options::new(width.saturating_sub(indent))
            .break_words(false)
            .word_splitter(textwrap::WordSplitter::NoHyphenation);
        for (index, line) in textwrap::wrap(&plain(text), options).iter().enumerate() {
            self.line(format!("{}{line}", if index == 0 { label.into() } else { " ".repeat(indent) }));
        }
    }

    /// Adds a table. The columns in the range `numbers` are aligned to the right.
    pub fn table(&mut self, head: &[&str], rows: Vec<Vec<String>>, numbers: std::ops::Range<usize>) {
        let rows = std::iter::once(head.iter().map(|title| style(title).dim().to_string()).collect())
            .chain(rows)
            .collect_vec();
        let width = |column: usize| {
            // A row with a single cell is a remark, and does not widen the first column.
            let cells = rows.iter().filter(|row| row.len() > 1).filter_map(|row| row.get(column));
            cells.map(|cell| measure_text_width(cell)).max().unwrap_or(0)
        };
        let widths = (0..head.len()).map(width).collect_vec();
        for row in &rows {
            let cell = |(column, cell): (usize, &String)| {
                let alignment = if numbers.contains(&column) { Alignment::Right } else { Alignment::Left };
                pad_str(cell, widths[column], alignment, None).into_owned()
            };
            self.line(row.iter().enumerate().map(cell).join("  "));
        }
    }

    pub fn name(&self, object: &Subject) -> String {
        if self.namespaces && !object.key.namespace.is_empty() {
            format!("{object} -n {}", object.key.namespace)
        } else {
            object.to_string()
        }
    }

    pub fn reason(&mut self, mark: &str, Detail { object, reason, message, since, remedy }: &Detail) {
        let object = object.as_ref().map(|object| format!("{}  ", style(self.name(object)).bold())).unwrap_or_default();
        let since = since.map(|since| style(format!("  for {}", age(since))).dim().to_string()).unwrap_or_default();
        self.line(format!("{mark} {object}{}{since}", style(reason).yellow()));
        self.wrap("  ", &sentence(message));
        if let Some(remedy) = remedy {
            self.wrap(&format!("  {} ", style("→").green()), remedy);
        }
    }
}

/// Replaces control characters with spaces, so that untrusted text cannot send escape sequences to the terminal.
pub fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Capitalises the text and ends it with a full stop.
fn sentence(text: &str) -> String {
    let mut letters = text.trim_end_matches('.').chars();
    // A field's path keeps its case.
    let is_word = text.split(' ').next().is_some_and(|first| first.chars().all(char::is_alphabetic));
    let first = letters.next().map(|first| if is_word { first.to_ascii_uppercase() } else { first });
    first.into_iter().chain(letters).chain(['.']).collect()
}

pub fn age(since: Timestamp) -> String {
    match between(since, Timestamp::now()).as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

pub fn counted(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Joins the first few names, and says how many more there are.
pub fn abbreviate(names: &[String]) -> String {
    const MAX_NAMES: usize = 4;
    let more = if names.len() > MAX_NAMES { format!(" and {} more", names.len() - MAX_NAMES) } else { String::new() };
    names.iter().take(MAX_NAMES).join(", ") + &more
}
