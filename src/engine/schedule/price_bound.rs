//! A lower bound on the price of new machines for some pods, by the cheapest CPU and memory on offer.

#![allow(clippy::cast_precision_loss, reason = "floats only rank pods, and rule out what is far too expensive")]

use super::catalogue::OfferCatalogue;
use super::resources::ResourceVector;

/// Bytes of memory that count as much as a core, at the middle one of the exchange rates.
const BYTES_PER_CORE: f64 = (4u64 << 30) as f64;
/// The exchange rates lie this many steps to either side, each half a power of two.
const STEPS: i32 = 12;

/// A price for each thousandth of CPU and of memory, at which no machine costs less than its room.
#[derive(Clone, Copy)]
pub struct Tariff([f64; 2]);

impl Tariff {
    pub fn of(self, amounts: &ResourceVector) -> f64 {
        amounts.0[0].max(0) as f64 * self.0[0] + amounts.0[1].max(0) as f64 * self.0[1]
    }
}

pub struct PriceBound(Vec<Tariff>);

impl PriceBound {
    pub fn new(catalogue: &OfferCatalogue) -> Self {
        let tariff = |step| {
            let units = Tariff([1.0, 2f64.powf(f64::from(step) / 2.0) / BYTES_PER_CORE]);
            let offers = catalogue.offers.iter().filter(|offer| offer.available);
            let unit_prices = offers.map(|offer| offer.price as f64 / units.of(&offer.host.free).max(1.0));
            let unit_price = unit_prices.reduce(f64::min).unwrap_or(0.0);
            Tariff(units.0.map(|units| units * unit_price))
        };
        Self((-STEPS..=STEPS).map(tariff).collect())
    }

    pub fn of(&self, requests: &ResourceVector) -> f64 {
        self.0.iter().map(|tariff| tariff.of(requests)).fold(0.0, f64::max)
    }

    /// Returns the tariff that gives these `requests` their bound, and so says what each part of them is worth.
    pub fn tariff_for(&self, requests: &ResourceVector) -> Tariff {
        let best = self.0.iter().max_by(|one, other| one.of(requests).total_cmp(&other.of(requests)));
        best.copied().filter(|best| best.of(requests) > 0.0).unwrap_or(Tariff([1.0, 1.0 / BYTES_PER_CORE]))
    }
}
