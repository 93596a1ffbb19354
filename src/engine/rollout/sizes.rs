//! How large each of a deployment's sets should be.

use std::fmt;

use super::{Bounds, SetView, Strategy};
use crate::keep::DISCARD_LOCAL_VOLUMES;

/// The kinds of replicas that sets give up, in order. Every set gives up one kind before any set gives up the next, so
/// that a blocked machine in one set holds up no other set.
const SCALE_DOWN_ORDER: [fn(&SetView) -> u32; 4] =
    [SetView::unfilled, SetView::unblocked, SetView::without_volumes, SetView::staying_available];

#[derive(Clone, Copy, Debug)]
pub struct Rollout<'a> {
    pub replicas: u32,
    pub strategy: Strategy,
    pub paused: bool,
    /// Why no machine of the current template can be made now.
    pub obstacle: Option<&'a str>,
    /// The set with the deployment's template, if there is one yet.
    pub current: Option<SetView>,
    /// All other sets, oldest first.
    pub old: &'a [SetView],
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sizes {
    /// The size of the current set, or `None` if there is no such set and none is to be created.
    pub current: Option<u32>,
    pub old: Vec<u32>,
    /// How many more of the available old machines to update in place.
    pub select: u32,
    /// What the rollout waits for, or `None` once it is complete.
    pub wait: Option<Wait>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wait {
    Paused,
    Obstacle(String),
    NewMachines(u32),
    LeavingMachines(u32),
    LocalVolumes(u32),
    Deletions(u32),
    Updates { left: u32, failed: u32, manual: bool },
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let machines = |count: &u32| if *count == 1 { "machine" } else { "machines" };
        match self {
            Self::Paused => write!(f, "the rollout is paused"),
            Self::Obstacle(why) => write!(f, "no machine is replaced while none can be made: {why}"),
            Self::NewMachines(count) => write!(f, "waiting for {count} new {} to be available", machines(count)),
            Self::LeavingMachines(count) => write!(f, "waiting for {count} {} to go", machines(count)),
            Self::LocalVolumes(count) => write!(
                f,
                "waiting for consent to lose the local volumes of {count} {} ({DISCARD_LOCAL_VOLUMES})",
                machines(count)
            ),
            Self::Deletions(count) => write!(f, "waiting for you to delete {count} old {}", machines(count)),
            Self::Updates { left, failed, manual } => {
                let how = if *manual { "selected by hand and " } else { "" };
                write!(f, "waiting for {left} {} to be {how}updated in place", machines(left))?;
                if *failed > 0 { write!(f, ", of which {failed} failed") } else { Ok(()) }
            }
        }
    }
}

pub fn plan(rollout: &Rollout) -> Sizes {
    let bounds = rollout.strategy.bounds(rollout.replicas);
    let mut sets = rollout.old.to_vec();
    if let Some(current) = rollout.current {
        sets.push(current);
    } else if !rollout.paused {
        sets.push(SetView::default());
    }
    let has_current = sets.len() > rollout.old.len();

    if rollout.strategy == Strategy::OnDelete && has_current {
        follow_deletions(&mut sets, bounds);
    } else if rollout.strategy.is_in_place() && has_current {
        follow_updates(&mut sets, rollout, bounds);
    } else if rollout.paused {
        scale_only(&mut sets, has_current, rollout.strategy, bounds);
    } else {
        advance(&mut sets, rollout, bounds);
    }

    let (old, current) = sets.split_at(rollout.old.len());
    Sizes {
        current: current.first().map(|set| set.replicas),
        old: old.iter().map(|set| set.replicas).collect(),
        select: select(rollout, &sets, bounds),
        wait: wait(rollout, old, current.first().copied().unwrap_or_default()),
    }
}

/// Advances the rollout by one step. The current set is the last of `sets`.
fn advance(sets: &mut [SetView], rollout: &Rollout, bounds: Bounds) {
    let Some((current, old)) = sets.split_last_mut() else { return };
    current.replicas = current.replicas.min(bounds.replicas);
    // A scale-down that has not been carried out is decided again: the floor may have risen, and now forbid it for
    // good.
    for set in old.iter_mut() {
        set.replicas = set.replicas.max(set.counts.available);
    }

    // Old machines that are unavailable count here too: they may recover, and the new ones may never work.
    let still_needed = match rollout.obstacle {
        Some(_) => bounds.replicas,
        None if volumes_blocking_recreate(rollout) > 0 => bounds.replicas,
        None => bounds.floor.saturating_sub(current.staying_available()),
    };
    let mut surplus = SetView::sum(old, |set| set.replicas).saturating_sub(still_needed);
    for removable in SCALE_DOWN_ORDER {
        for set in old.iter_mut() {
            let cut = removable(set).min(surplus);
            set.replicas -= cut;
            surplus -= cut;
        }
    }

    let old_footprint = SetView::sum(old, SetView::footprint);
    let room = match rollout.strategy {
        Strategy::Recreate if old_footprint > 0 => 0,
        _ => bounds.ceiling.saturating_sub(old_footprint),
    };
    current.replicas = current.replicas.max(room.min(bounds.replicas));
    shrink_to(sets, bounds.ceiling);
}

/// Returns how many old machines hold up a `Recreate` with their local volumes. `Recreate` creates nothing until every
/// old machine has gone, so removing only the other machines would be an outage with no end.
fn volumes_blocking_recreate(rollout: &Rollout) -> u32 {
    if rollout.strategy == Strategy::Recreate {
        SetView::sum(rollout.old, |set| set.counts.blocked_by_volumes)
    } else {
        0
    }
}

/// Sizes the sets for an in-place update. Updated machines move between sets by themselves, so each size follows the
/// machines that the set has. Old sets create nothing: the current set creates the surge and any missing machines.
fn follow_updates(sets: &mut [SetView], rollout: &Rollout, bounds: Bounds) {
    for set in sets.iter_mut() {
        set.replicas = set.counts.staying();
    }
    let Some(current) = sets.last_mut() else { return };
    current.replicas = current.replicas.min(bounds.replicas);
    if current.replicas == bounds.replicas && !rollout.paused {
        // The old machines that are left are those that the surge has replaced.
        return advance(sets, rollout, bounds);
    }
    // New machines that are not available yet are removed before a machine whose update would be wasted.
    let starting = current.unfilled().saturating_sub(current.counts.updating);
    let excess = SetView::sum(sets, |set| set.replicas).saturating_sub(bounds.ceiling);
    sets[sets.len() - 1].replicas -= starting.min(excess);
    shrink_to(sets, bounds.ceiling);
    let Some((current, old)) = sets.split_last_mut() else { return };
    let total = if rollout.paused || rollout.obstacle.is_some() { bounds.replicas } else { bounds.ceiling };
    let room = total.saturating_sub(SetView::sum(old, SetView::footprint));
    current.replicas = current.replicas.max(room.min(bounds.replicas));
}

/// Sizes the sets for `OnDelete`. Old sets keep their machines as far as the replicas allow, and the current set grows
/// into the room that they leave.
fn follow_deletions(sets: &mut [SetView], bounds: Bounds) {
    for set in sets.iter_mut() {
        set.replicas = set.counts.staying();
    }
    let Some((current, old)) = sets.split_last_mut() else { return };
    shrink_to(old, bounds.replicas.saturating_sub(current.staying_available()));
    let staying = current.replicas.min(bounds.replicas - SetView::sum(old, |set| set.replicas));
    current.replicas = staying.max(bounds.replicas.saturating_sub(SetView::sum(old, SetView::footprint)));
}

/// Returns how many more available old machines to select for an in-place update.
fn select(rollout: &Rollout, sets: &[SetView], bounds: Bounds) -> u32 {
    let automatic = matches!(rollout.strategy, Strategy::InPlace { manual: false, .. });
    if !automatic || rollout.paused || rollout.obstacle.is_some() {
        return 0;
    }
    let Some((current, old)) = sets.split_last() else { return 0 };
    let selected = SetView::sum(old, |set| set.counts.updating + set.counts.update_failed);
    let needed = bounds.replicas.saturating_sub(current.replicas).saturating_sub(selected);
    let spare = SetView::sum(sets, SetView::staying_available).saturating_sub(bounds.floor);
    needed.min(spare).min(SetView::sum(old, SetView::staying_available))
}

/// Sizes the sets of a paused deployment: follows a change of replicas without moving machines from one set to another.
fn scale_only(sets: &mut [SetView], has_current: bool, strategy: Strategy, bounds: Bounds) {
    let Some(last) = sets.len().checked_sub(1) else { return };
    let active: Vec<usize> = (0..sets.len()).filter(|&index| sets[index].replicas > 0).collect();
    let only = match active[..] {
        [] if strategy == Strategy::Recreate && !sets[..last].iter().all(SetView::is_empty) => return,
        [] => Some(last),
        [only] => Some(only),
        _ => (has_current && sets[last].staying_available() >= bounds.replicas).then_some(last),
    };
    if let Some(only) = only {
        for (index, set) in sets.iter_mut().enumerate() {
            set.replicas = if index == only { bounds.replicas } else { 0 };
        }
        return;
    }
    // A machine that was chosen for a scale-down takes its replica with it.
    let mut excess = SetView::sum(sets, |set| set.replicas).saturating_sub(bounds.replicas);
    for set in sets.iter_mut() {
        let cut = set.replicas.saturating_sub(set.counts.staying()).min(set.counts.going).min(excess);
        set.replicas -= cut;
        excess -= cut;
    }
    shrink_to(sets, bounds.ceiling);
    let newest = if has_current { last } else { active[active.len() - 1] };
    sets[newest].replicas += bounds.replicas.saturating_sub(SetView::sum(sets, |set| set.replicas));
}

/// Shrinks the sets in proportion until they fit under `ceiling`. Unfilled replicas go first, so the floor holds.
fn shrink_to(sets: &mut [SetView], ceiling: u32) {
    for removable in SCALE_DOWN_ORDER {
        let total = |count: fn(&SetView) -> u32| sets.iter().map(|set| u64::from(count(set))).sum::<u64>();
        let mut weight = total(removable);
        let mut excess = total(|set| set.replicas).saturating_sub(ceiling.into()).min(weight);
        for set in sets.iter_mut().filter(|set| removable(set) > 0) {
            let own = removable(set);
            let share = (u128::from(excess) * u128::from(own)).div_ceil(weight.into());
            let cut = u32::try_from(share).unwrap_or(own);
            set.replicas -= cut;
            excess -= u64::from(cut);
            weight -= u64::from(own);
        }
    }
}

fn wait(rollout: &Rollout, old: &[SetView], current: SetView) -> Option<Wait> {
    let leaving = |set: &SetView| set.counts.total.saturating_sub(set.replicas).max(set.counts.going);
    let withheld = |set: &SetView| set.counts.blocked_by_volumes.saturating_sub(set.replicas);
    let withheld = SetView::sum(old, withheld).saturating_add(withheld(&current));
    let to_update = SetView::sum(old, |set| set.replicas).min(rollout.replicas.saturating_sub(current.replicas));
    if rollout.paused {
        Some(Wait::Paused)
    } else if let Some(why) = rollout.obstacle
        && current.staying_available() < rollout.replicas
    {
        Some(Wait::Obstacle(why.to_owned()))
    } else if let (Strategy::InPlace { manual, .. }, left @ 1..) = (rollout.strategy, to_update) {
        Some(Wait::Updates {
            left,
            failed: SetView::sum(old, |set| set.counts.update_failed + set.counts.preserved).min(left),
            manual,
        })
    } else if let blocking @ 1.. = volumes_blocking_recreate(rollout) {
        Some(Wait::LocalVolumes(blocking))
    } else if current.unfilled() > 0 && current.counts.going == 0 {
        Some(Wait::NewMachines(current.unfilled()))
    } else if rollout.strategy == Strategy::OnDelete && to_update > 0 && SetView::sum(old, leaving) == 0 {
        Some(Wait::Deletions(to_update))
    } else if withheld > 0 {
        Some(Wait::LocalVolumes(withheld))
    } else {
        let leaving = SetView::sum(old, leaving).saturating_add(leaving(&current));
        let missing = rollout.replicas - current.staying_available();
        if leaving > 0 {
            Some(Wait::LeavingMachines(leaving))
        } else if missing > 0 {
            Some(Wait::NewMachines(missing))
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rollout::Portion::Count;

    type Set = (u32, &'static str);

    fn rolling(replicas: u32, surge: u32, unavailable: u32) -> Rollout<'static> {
        let strategy = Strategy::Rolling { surge: Count(surge), unavailable: Count(unavailable) };
        Rollout { replicas, strategy, paused: false, obstacle: None, current: None, old: &[] }
    }

    fn sizes(rollout: Rollout, old: &[Set], current: Option<Set>) -> Sizes {
        let view = |(replicas, machines): Set| SetView::of(replicas, machines);
        let old: Vec<_> = old.iter().copied().map(view).collect();
        plan(&Rollout { old: &old, current: current.map(view), ..rollout })
    }

    #[test]
    fn recreate_does_not_begin_while_a_local_volume_would_keep_it_from_ending() {
        let recreate = Rollout { strategy: Strategy::Recreate, ..rolling(3, 0, 0) };
        let blocked = sizes(recreate, &[(3, "AAV")], None);
        assert_eq!((blocked.old, blocked.current, blocked.wait), (vec![3], Some(0), Some(Wait::LocalVolumes(1))));
        assert_eq!(sizes(recreate, &[(3, "AAA")], None).old, [0]);
    }

    #[track_caller]
    fn check(rollout: Rollout, old: &[Set], current: Option<Set>, expected: (&[u32], Option<u32>)) {
        let sizes = sizes(rollout, old, current);
        assert_eq!((&sizes.old[..], sizes.current), expected);
    }

    #[test]
    fn a_rolling_update_uses_both_sides_and_no_more() {
        check(rolling(3, 1, 1), &[], None, (&[], Some(3)));
        check(rolling(3, 1, 1), &[(3, "AAA")], None, (&[2], Some(1)));
        check(rolling(3, 1, 0), &[(3, "AAA")], None, (&[3], Some(1)));
        check(rolling(3, 0, 1), &[(3, "AAA")], None, (&[2], Some(0)));
        check(rolling(3, 1, 0), &[(3, "AAA")], Some((1, "A")), (&[2], Some(1)));
    }

    #[test]
    fn a_draining_machine_uses_up_the_surge() {
        check(rolling(3, 1, 0), &[(2, "AAg")], Some((1, "A")), (&[2], Some(1)));
        check(rolling(3, 1, 0), &[(2, "AA")], Some((1, "A")), (&[2], Some(2)));
    }

    #[test]
    fn unavailable_old_machines_go_first_but_not_all_at_once() {
        check(rolling(4, 1, 1), &[(2, "AA"), (2, "Aj")], None, (&[2, 1], Some(1)));
        check(rolling(4, 1, 1), &[(4, "jjjj")], None, (&[3], Some(1)));
    }

    #[test]
    fn a_set_with_a_blocked_machine_shrinks_last() {
        check(rolling(3, 1, 0), &[(1, "V"), (1, "P"), (1, "A")], Some((1, "A")), (&[1, 1, 0], Some(1)));
        check(rolling(3, 1, 0), &[(1, "V"), (1, "P")], Some((2, "AA")), (&[1, 0], Some(2)));
        check(rolling(3, 1, 0), &[(0, "V"), (3, "AAA")], None, (&[1, 2], Some(0)));
        assert_eq!(sizes(rolling(2, 1, 0), &[(0, "V")], Some((2, "AA"))).wait, Some(Wait::LocalVolumes(1)));
    }

    #[test]
    fn a_cut_that_the_floor_forbids_moves_to_an_unavailable_machine() {
        check(rolling(3, 0, 1), &[(0, "A"), (2, "jj")], Some((0, "")), (&[1, 1], Some(0)));
    }

    #[test]
    fn f4_a_new_set_at_its_allowed_size_keeps_that_size() {
        check(rolling(2, 1, 0), &[(2, "AA")], Some((1, "j")), (&[2], Some(1)));
        check(rolling(3, 1, 0), &[(2, "AA")], Some((2, "jj")), (&[2], Some(2)));
        check(Rollout { paused: true, ..rolling(2, 1, 0) }, &[(2, "AA")], Some((1, "j")), (&[2], Some(1)));
    }

    #[test]
    fn f21_a_scale_down_that_was_asked_for_is_not_spent_twice() {
        check(rolling(6, 3, 1), &[(6, "AAAAAA")], Some((3, "jjj")), (&[5], Some(3)));
        check(rolling(6, 3, 1), &[(5, "AAAAAA")], Some((3, "jjj")), (&[5], Some(3)));
    }

    #[test]
    fn scaling_in_mid_rollout_grows_the_new_set_and_keeps_what_works() {
        check(rolling(8, 1, 0), &[(4, "AAAA")], Some((1, "j")), (&[4], Some(5)));
        check(rolling(2, 1, 0), &[(4, "AAAA")], Some((4, "jjjj")), (&[2], Some(1)));
        check(rolling(0, 1, 0), &[(4, "AAAA")], Some((1, "j")), (&[0], Some(0)));
    }

    #[test]
    fn recreate_waits_until_the_old_machines_are_gone() {
        let recreate = Rollout { strategy: Strategy::Recreate, ..rolling(3, 0, 0) };
        check(recreate, &[(3, "AAA")], None, (&[0], Some(0)));
        check(recreate, &[(0, "g")], Some((0, "")), (&[0], Some(0)));
        check(Rollout { paused: true, ..recreate }, &[(0, "g")], Some((0, "")), (&[0], Some(0)));
        check(recreate, &[(0, "")], Some((0, "")), (&[0], Some(3)));
    }

    #[test]
    fn nothing_is_given_up_while_no_replacement_can_be_made() {
        let blocked = Rollout { obstacle: Some("no class"), ..rolling(3, 1, 1) };
        check(blocked, &[(3, "AAA")], None, (&[3], Some(1)));
        check(Rollout { strategy: Strategy::Recreate, ..blocked }, &[(3, "AAA")], None, (&[3], Some(0)));
        check(blocked, &[(5, "AAAAA")], None, (&[3], Some(0)));
    }

    #[test]
    fn a_paused_deployment_only_scales() {
        let paused = |replicas| Rollout { paused: true, ..rolling(replicas, 1, 1) };
        check(paused(3), &[], None, (&[], None));
        check(paused(5), &[(0, ""), (3, "AAA")], None, (&[0, 5], None));
        check(paused(4), &[(2, "AA")], Some((3, "AAA")), (&[2], Some(3)));
        check(paused(8), &[(2, "AA")], Some((3, "AAA")), (&[2], Some(6)));
        check(paused(5), &[(8, "AAAAAAAA")], Some((4, "AAAA")), (&[4], Some(2)));
        check(paused(3), &[(1, "A")], Some((3, "AAA")), (&[0], Some(3)));
    }

    #[test]
    fn the_plan_says_what_it_waits_for() {
        let wait = |old: &[Set], current| sizes(rolling(2, 1, 0), old, Some(current)).wait;
        assert_eq!(wait(&[(2, "AA")], (1, "j")), Some(Wait::NewMachines(1)));
        assert_eq!(wait(&[(1, "Ag")], (1, "A")), Some(Wait::LeavingMachines(1)));
        assert_eq!(wait(&[], (2, "AAg")), Some(Wait::LeavingMachines(1)));
        assert_eq!(wait(&[(0, "")], (2, "AA")), None);
    }

    #[test]
    fn an_update_in_place_follows_the_machines_and_selects_within_the_bounds() {
        let auto = |replicas, surge, unavailable| Rollout {
            strategy: Strategy::InPlace { surge: Count(surge), unavailable: Count(unavailable), manual: false },
            ..rolling(replicas, 0, 0)
        };
        let strategy = Strategy::InPlace { surge: Count(2), unavailable: Count(1), manual: true };
        for (rollout, old, current, expected) in [
            (auto(4, 0, 2), (4, "AAAA"), (0, ""), (4, 0, 2)),
            (auto(4, 0, 2), (4, "AAuf"), (0, ""), (4, 0, 0)),
            (auto(4, 0, 2), (4, "AAf"), (0, "u"), (3, 1, 0)),
            (auto(4, 0, 2), (3, "AAf"), (1, "A"), (3, 1, 1)),
            (auto(4, 0, 1), (4, "AAAg"), (0, ""), (3, 0, 0)),
            (auto(4, 0, 1), (3, "AAA"), (0, ""), (3, 1, 0)),
            (auto(3, 1, 0), (3, "AAA"), (0, ""), (3, 1, 0)),
            (auto(3, 1, 0), (3, "AAA"), (1, "A"), (3, 1, 1)),
            (auto(3, 1, 1), (2, "Au"), (2, "AA"), (2, 2, 0)),
            (auto(3, 1, 0), (1, "A"), (3, "AAA"), (0, 3, 0)),
            (auto(3, 0, 1), (3, "AAu"), (2, "jj"), (3, 0, 0)),
            (auto(6, 0, 1), (3, "AAu"), (1, "A"), (3, 3, 0)),
            (auto(2, 0, 1), (3, "AAA"), (1, "A"), (1, 1, 1)),
            (Rollout { paused: true, ..auto(3, 1, 1) }, (3, "AA"), (0, "u"), (2, 1, 0)),
            (Rollout { obstacle: Some("no class"), ..auto(3, 1, 1) }, (3, "AAA"), (0, ""), (3, 0, 0)),
            (Rollout { strategy, ..auto(3, 0, 0) }, (3, "AAA"), (0, ""), (3, 0, 0)),
        ] {
            let sizes = sizes(rollout, &[old], Some(current));
            assert_eq!((sizes.old[0], sizes.current.unwrap(), sizes.select), expected, "{old:?} {current:?}");
        }
    }

    #[test]
    fn on_delete_replaces_only_what_is_gone() {
        let on_delete = |replicas| Rollout { strategy: Strategy::OnDelete, ..rolling(replicas, 0, 0) };
        check(on_delete(3), &[(3, "AAA")], None, (&[3], Some(0)));
        check(on_delete(3), &[(3, "AAg")], Some((0, "")), (&[2], Some(0)));
        check(on_delete(3), &[(2, "AA")], Some((0, "")), (&[2], Some(1)));
        check(on_delete(5), &[(2, "AA")], Some((1, "A")), (&[2], Some(3)));
        check(on_delete(2), &[(2, "AA")], Some((1, "A")), (&[1], Some(1)));
        check(on_delete(2), &[(2, "AA")], Some((1, "j")), (&[2], Some(0)));
        assert_eq!(sizes(on_delete(3), &[(2, "AA")], Some((1, "A"))).wait, Some(Wait::Deletions(2)));
    }
}
