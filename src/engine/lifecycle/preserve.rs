//! Preserves a machine for debugging, for a limited time.

use jiff::Timestamp;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PreserveMode {
    #[default]
    Unset,
    Never,
    Now,
    WhenFailed,
    /// The machine's set chose to preserve it when it failed.
    Auto,
    /// The requested mode cannot be read, so the preservation neither begins nor ends.
    Unclear,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Preservation {
    pub mode: PreserveMode,
    pub failed: bool,
    /// When the preservation expires. It is set once the preservation has begun.
    pub expiry: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Begin,
    /// Remove the requested mode. This comes before `End`, because the preservation would otherwise begin again.
    Withdraw,
    End,
}

impl Preservation {
    /// Whether the machine is to be preserved now. The preservation need not have begun, since a set may see the
    /// failure first.
    pub fn keeps(self, now: Timestamp) -> bool {
        let wanted = match self.mode {
            PreserveMode::Unset | PreserveMode::Never => false,
            PreserveMode::Now => true,
            PreserveMode::WhenFailed | PreserveMode::Auto => self.failed,
            PreserveMode::Unclear => self.expiry.is_some(),
        };
        wanted && !self.has_expired(now)
    }

    /// Returns the next change to the preservation, if any. `in_set` says that the machine belongs to a set.
    pub fn next(self, in_set: bool, now: Timestamp) -> Option<Change> {
        match (self.mode, self.has_expired(now)) {
            (PreserveMode::Unclear, _) => None,
            // The set deletes the machine now. Without its mode, the machine would look like a new failure to the set.
            (_, true) if self.failed && in_set => None,
            (PreserveMode::Now | PreserveMode::WhenFailed | PreserveMode::Auto, true) => Some(Change::Withdraw),
            (PreserveMode::Auto, _) if !self.failed => Some(Change::Withdraw),
            _ if self.keeps(now) => self.expiry.is_none().then_some(Change::Begin),
            _ => self.expiry.map(|_| Change::End),
        }
    }

    fn has_expired(self, now: Timestamp) -> bool {
        self.expiry.is_some_and(|expiry| expiry <= now)
    }
}

#[cfg(test)]
mod tests {
    use Change::{Begin, End, Withdraw};
    use PreserveMode::{Auto, Never, Now, Unclear, Unset, WhenFailed};

    use super::*;
    use crate::time::at;

    #[test]
    fn a_machine_is_preserved_while_its_mode_asks_for_it_and_not_for_ever() {
        let running = Some(at(200));
        let over = Some(at(100));
        for (mode, failed, expiry, in_set, keeps, change) in [
            (Unset, true, None, true, false, None),
            (Now, false, None, true, true, Some(Begin)),
            (Now, false, running, true, true, None),
            (Now, false, over, true, false, Some(Withdraw)),
            (Unset, false, over, true, false, Some(End)),
            (WhenFailed, false, None, true, false, None),
            (WhenFailed, true, None, true, true, Some(Begin)),
            (WhenFailed, false, running, true, false, Some(End)),
            (WhenFailed, true, over, false, false, Some(Withdraw)),
            (Auto, true, over, true, false, None),
            (Auto, false, running, true, false, Some(Withdraw)),
            (Never, true, running, true, false, Some(End)),
            (Unclear, true, running, true, true, None),
            (Unclear, true, None, true, false, None),
        ] {
            let preservation = Preservation { mode, failed, expiry };
            let decided = (preservation.keeps(at(100)), preservation.next(in_set, at(100)));
            assert_eq!(decided, (keeps, change), "{preservation:?}");
        }
    }
}
