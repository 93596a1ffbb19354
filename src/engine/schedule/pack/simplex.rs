//! The revised simplex method for a covering problem: finds the cheapest mix of columns that meets each row's demand.
//!
//! Column generation needs the duals, and must add columns between pivots. The solvers in pure Rust offer neither.

use itertools::Itertools;

const TOLERANCE: f64 = 1e-9;

struct Basic {
    /// The basic variable's column, or `None` for a row's surplus variable.
    column: Option<usize>,
    cost: f64,
    amount: f64,
    /// This variable's row of the inverse of the basis.
    inverse: Vec<f64>,
}

pub struct Simplex(Vec<Basic>);

impl Simplex {
    /// Starts with one column for each row, which covers one unit of that row at the matching entry of `costs`.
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

    /// Brings into the basis the surplus variable of a row that is cheaper to over-supply. Returns whether there was
    /// such a row.
    pub fn release_surplus(&mut self, duals: &[f64]) -> bool {
        let scale = duals.iter().copied().fold(0.0, f64::max);
        let Some(row) = duals.iter().position(|dual| *dual < -TOLERANCE * scale) else { return false };
        self.enter(None, &unit(duals.len(), row, -1.0), 0.0);
        true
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
            for (entry, pivot) in basic.inverse.iter_mut().zip(&inverse) {
                *entry -= rate * pivot;
            }
        }
        self.0[leaving] = Basic { column, cost, amount, inverse };
    }

    /// Returns the columns in the solution, each with its amount.
    pub fn solution(&self) -> impl Iterator<Item = (usize, f64)> {
        self.0.iter().filter(|basic| basic.amount > 1e-5).filter_map(|basic| Some((basic.column?, basic.amount)))
    }
}

fn unit(length: usize, index: usize, value: f64) -> Vec<f64> {
    (0..length).map(|other| if other == index { value } else { 0.0 }).collect()
}
