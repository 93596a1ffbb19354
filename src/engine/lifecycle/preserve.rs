//! Keeping a machine for debugging, for a limited time.

use jiff::Timestamp;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PreserveMode {
    #[default]
    Unset,
    Never,
    Now,
    WhenFailed,
    /// Its set chose it when it failed.
    Auto,
    /// It cannot be read, so things stay as they are.
    Unclear,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Preservation {
    pub wish: PreserveMode,
    pub failed: bool,
    /// Set once it has begun.
    pub expiry: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Begin,
    /// Remove the wish. It comes before the end, which would otherwise be followed by a new beginning.
    Withdraw,
    End,
}

impl Preservation {
    /// It need not have begun: a set may see the failure first.
    pub fn keeps(self, now: Timestamp) -> bool {
        let wanted = match self.wish {
            PreserveMode::Unset | PreserveMode::Never => false,
            PreserveMode::Now => true,
            PreserveMode::WhenFailed | PreserveMode::Auto => self.failed,
            PreserveMode::Unclear => self.expiry.is_some(),
        };
        wanted && !self.has_expired(now)
    }

    /// A machine that is `pooled` has a set.
    pub fn next(self, pooled: bool, now: Timestamp) -> Option<Change> {
        match (self.wish, self.has_expired(now)) {
            (PreserveMode::Unclear, _) => None,
            // Its set deletes it now, and would otherwise take it for a new failure.
            (_, true) if self.failed && pooled => None,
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
    fn a_machine_is_kept_while_that_is_wished_and_not_for_ever() {
        let (running, over) = (Some(at(200)), Some(at(100)));
        for (wish, failed, expiry, pooled, keeps, change) in [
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
            let preservation = Preservation { wish, failed, expiry };
            let decided = (preservation.keeps(at(100)), preservation.next(pooled, at(100)));
            assert_eq!(decided, (keeps, change), "{preservation:?}");
        }
    }
}
