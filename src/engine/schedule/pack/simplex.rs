//! The revised simplex method for covering: buy columns, at least cost, until each row has what it wants.
//!
//! Column generation needs the duals, and columns that join between pivots. The solvers in pure Rust give neither.

use itertools::Itertools;

const TOLERANCE: f64 = 1e-9;

struct Basic {
    /// `None` for a row's surplus.
    column: Option<usize>,
    cost: f64,
    amount: f64,
    /// Its row of the basis's inverse.
    inverse: Vec<f64>,
}

pub struct Simplex(Vec<Basic>);

impl Simplex {
    /// The first columns have one unit of one row each, at these `costs`.
    pub fn new(wanted: impl ExactSizeIterator<Item = f64>, costs: impl Iterator<Item = f64>) -> Self {
        let rows = wanted.len();
        let basic = |(row, (wanted, cost)): (usize, (f64, f64))| {
            // A different nudge for each row rules out the ties on which pivoting could cycle.
            Basic { column: Some(row), cost, amount: wanted + 1e-8 * (row + 1) as f64, inverse: unit(rows, row, 1.0) }
        };
        Self(wanted.zip(costs).enumerate().map(basic).collect())
    }

    pub fn duals(&self) -> Vec<f64> {
        (0..self.0.len()).map(|row| self.0.iter().map(|basic| basic.cost * basic.inverse[row]).sum()).collect()
    }

    /// Whether some row was cheaper to over-supply.
    pub fn release_surplus(&mut self, duals: &[f64]) -> bool {
        let scale = duals.iter().copied().fold(0.0, f64::max);
        let row = duals.iter().position(|dual| *dual < -TOLERANCE * scale);
        row.inspect(|&row| self.enter(None, &unit(duals.len(), row, -1.0), 0.0)).is_some()
    }

    pub fn enter(&mut self, column: Option<usize>, entries: &[f64], cost: f64) {
        let rates = self
            .0
            .iter()
            .map(|basic| basic.inverse.iter().zip(entries).map(|(one, other)| one * other).sum::<f64>())
            .collect_vec();
        let limits = (0..rates.len())
            .filter(|&index| rates[index] > TOLERANCE)
            .map(|index| (index, self.0[index].amount / rates[index]));
        let Some((leaving, amount)) = limits.min_by(|one, other| one.1.total_cmp(&other.1)) else { return };
        let inverse = self.0[leaving].inverse.iter().map(|entry| entry / rates[leaving]).collect_vec();
        for (basic, rate) in self.0.iter_mut().zip(rates) {
            basic.amount -= rate * amount;
            basic.inverse.iter_mut().zip(&inverse).for_each(|(entry, pivot)| *entry -= rate * pivot);
        }
        self.0[leaving] = Basic { column, cost, amount, inverse };
    }

    /// Columns, and how much of each is bought.
    pub fn solution(&self) -> impl Iterator<Item = (usize, f64)> {
        self.0.iter().filter(|basic| basic.amount > 1e-5).filter_map(|basic| Some((basic.column?, basic.amount)))
    }
}

fn unit(length: usize, index: usize, value: f64) -> Vec<f64> {
    (0..length).map(|other| if other == index { value } else { 0.0 }).collect()
}
