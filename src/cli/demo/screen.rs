//! The demo's output: redrawn in place in a terminal, and a line for each change anywhere else.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish};
use parking_lot::Mutex;

/// The state of a step of the demo at one moment, as a headline and a table.
pub trait View {
    fn headline(&self) -> String;

    fn rows(&self) -> Vec<String>;
}

pub struct Screen {
    live: ProgressBar,
    /// The headline and the rows that were last shown of the current step.
    shown: Mutex<(String, String)>,
}

impl Screen {
    pub fn new() -> Self {
        let live =
            ProgressBar::with_draw_target(None, ProgressDrawTarget::stdout()).with_finish(ProgressFinish::AndClear);
        live.set_style(indicatif::ProgressStyle::default_spinner());
        Self { live, shown: Mutex::default() }
    }

    /// Clears the live display, and prints text that is not redrawn.
    pub fn print_line(&self, text: &str) {
        self.live.disable_steady_tick();
        self.live.finish_and_clear();
        // The demo goes on even if its output cannot be written.
        drop(crate::cli::print(&format!("{text}\n")));
    }

    pub fn busy(&self, step: &str) {
        self.show(step, &[]);
    }

    pub fn show(&self, headline: &str, rows: &[String]) {
        let rows: String = rows.iter().flat_map(|row| ["\n  ", row.trim_end()]).collect();
        let (previous, _) = std::mem::replace(&mut *self.shown.lock(), (headline.to_owned(), rows.clone()));
        if !self.live.is_hidden() {
            if self.live.is_finished() {
                self.live.reset();
            }
            self.live.enable_steady_tick(Duration::from_millis(100));
            self.live.set_message(format!("{headline}{rows}"));
        } else if previous != headline {
            self.print_line(&format!("  {headline}"));
        }
    }

    /// Leaves what was last shown on the screen.
    pub fn keep(&self) {
        let (headline, rows) = std::mem::take(&mut *self.shown.lock());
        self.print_line(&if self.live.is_hidden() { rows } else { format!("  {headline}{rows}") });
    }
}
