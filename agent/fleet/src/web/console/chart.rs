//! The geometry of the chart of violations over time.

use crate::inventory::overview::Period;

const LEFT: f64 = 52.0;
const WIDTH: f64 = 940.0;
const FLOOR: f64 = 170.0;
const HEIGHT: f64 = 160.0;

pub struct Bar {
    pub period: Period,
    pub x: f64,
    pub width: f64,
    /// The top and the height of each part.
    pub blocked: (f64, f64),
    pub reported: (f64, f64),
    pub label: Option<String>,
}

pub struct Chart {
    pub bars: Vec<Bar>,
    /// Each with its height and its count.
    pub lines: Vec<(f64, i64)>,
}

impl Chart {
    pub fn of(periods: &[Period], days: i64) -> Self {
        let highest =
            periods.iter().map(|period| period.blocked + period.reported).max().unwrap_or(0);
        let steps = (0..18).flat_map(|power| [1, 2, 5].map(|digit| digit * 10_i64.pow(power)));
        let step = steps.into_iter().find(|step| step * 4 >= highest).unwrap_or(highest);
        let (scale, slot) = (HEIGHT / (step * 4) as f64, WIDTH / periods.len() as f64);
        let bar = |(index, period): (usize, &Period)| {
            let (blocked, reported) =
                (period.blocked as f64 * scale, period.reported as f64 * scale);
            let label = period
                .start
                .to_string()
                .get(if days == 1 { 11..16 } else { 5..10 })
                .map(String::from);
            Bar {
                period: period.clone(),
                x: LEFT + slot * (index as f64 + 0.15),
                width: slot * 0.7,
                blocked: (FLOOR - blocked, blocked),
                reported: (FLOOR - blocked - reported, reported),
                label: label.filter(|_| (periods.len() - 1 - index).is_multiple_of(4)),
            }
        };
        Self {
            bars: periods.iter().enumerate().map(bar).collect(),
            lines: (0..=4)
                .map(|line| (FLOOR - (line * step) as f64 * scale, line * step))
                .collect(),
        }
    }
}
