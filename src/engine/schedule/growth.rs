//! Serving pods from pools of one instance type each, where the caller chooses among the pools.

use super::draft::Line;
use super::problem::Problem;
use super::resources::PODS;
use super::round::Round;
use super::{Launch, Plan};

pub struct Growth<'a> {
    round: Round<'a>,
    left: Vec<Line>,
}

impl<'a> Growth<'a> {
    /// Seats the pods that fit on the nodes that there are. No preference is worth a node.
    pub fn new(problem: &'a Problem) -> Self {
        let mut this = Self { round: Round::new(problem), left: Vec::new() };
        this.round.effort = 0;
        this.round.classes.all.iter_mut().for_each(|class| class.ladder = vec![class.bare]);
        this.allow(&[]);
        this.left = this.round.serve_waiting();
        this
    }

    pub fn is_done(&self) -> bool {
        self.left.is_empty()
    }

    /// The nodes, up to `most`, that the pool would add for the pods that are left. Nothing changes.
    pub fn estimate(&mut self, pool: usize, most: u32) -> Vec<Launch> {
        let (seats, hosts) = (self.round.seats.len(), self.round.board.hosts.len());
        let starting = self.round.open[1].len();
        let (launches, _) = self.buy(&[(pool, most)]);
        self.round.rewind(seats, hosts);
        self.round.open[1].truncate(starting);
        launches
    }

    /// Adds at most so many nodes of each of these pools.
    pub fn commit(&mut self, shares: &[(usize, u32)]) -> Vec<Launch> {
        let (launches, left) = self.buy(shares);
        // A spread may now admit more pods where there was room before.
        self.allow(&[]);
        self.left = self.round.serve(left);
        launches
    }

    /// Its obstacles take no account of limits.
    pub fn finish(mut self) -> Plan {
        self.round.market.headroom.fill(super::Resources::default());
        self.round.plan_since(0, self.left)
    }

    fn buy(&mut self, shares: &[(usize, u32)]) -> (Vec<Launch>, Vec<Line>) {
        self.allow(shares);
        let (first, mut open) = (self.round.seats.len(), std::mem::take(&mut self.round.open));
        let left = self.round.serve(self.left.clone());
        open[1].append(&mut self.round.open[1]);
        self.round.open = open;
        (self.round.plan_since(first, Vec::new()).launches, left)
    }

    /// Every node has room for some pods, so a limit on that is one on nodes.
    fn allow(&mut self, shares: &[(usize, u32)]) {
        for (index, pool) in self.round.problem.pools.iter().enumerate() {
            let most = shares.iter().find(|(shared, _)| *shared == index).map_or(0, |(_, most)| *most);
            let each = pool.types.first().map_or(0, |kind| kind.capacity.get(PODS));
            self.round.market.headroom[index] = [(PODS, each.saturating_mul(most.into()))].into_iter().collect();
        }
    }
}
