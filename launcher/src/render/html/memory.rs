//! The section on memory: the peaks in a sentence, and a chart of the ranks' sizes over time.

use maud::{Markup, html};

use crate::render::json::record::Point;
use crate::render::json::{self, JobRecord, span};
use crate::render::{memory, words};

const WIDTH: f64 = 880.0;
const HEIGHT: f64 = 250.0;
/// The margins leave room for the labels of the axes.
const LEFT: f64 = 66.0;
const RIGHT: f64 = WIDTH - 28.0;
const TOP: f64 = 12.0;
const BOTTOM: f64 = HEIGHT - 28.0;
const MOST_POINTS: usize = 500;
/// An axis has at most this many steps.
const MOST_STEPS: f64 = 6.0;
const ROUND_SECONDS: [f64; 14] =
    [0.5, 1.0, 2.0, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0, 1800.0, 3600.0, 7200.0, 21600.0];

pub fn section(record: &JobRecord) -> Markup {
    let Some(memory) = record.memory() else { return html! {} };
    let points = Vec::from_iter(memory.timeline.iter().filter(|point| point.count > 0).take(MOST_POINTS));
    let total = points.iter().filter(|point| point.count > 1).map(|point| point.total).max();
    html! {
        section #memory {
            h2 { "Memory" }
            p.lead {
                (memory::peak_sentence(&memory.peaks()).unwrap_or_default())
                @if let Some(total) = total { " All ranks together were seen to hold " (words::size(total)) "." }
            }
            @if points.len() > 1 {
                ul.legend.shown {
                    li { span.swatch.largest {} @if total.is_some() { "the largest rank" } @else { "the rank" } }
                    @if total.is_some() {
                        li { span.swatch.mean {} "the average" }
                        li { span.swatch.band {} "from the smallest to the largest" }
                    }
                }
                (chart(&points, total.is_some()))
            }
        }
    }
}

fn chart(points: &[&Point], has_several_ranks: bool) -> Markup {
    let end = points.iter().map(|point| span(point.time).as_secs_f64()).fold(ROUND_SECONDS[0], f64::max);
    let days = (end / MOST_STEPS / 86400.0).ceil() * 86400.0;
    let time_step = ROUND_SECONDS.into_iter().find(|step| end / step <= MOST_STEPS).unwrap_or(days);
    let largest = points.iter().map(|point| point.largest).max().unwrap_or(0).max(1) as f64;
    let size_step = (largest / MOST_STEPS).log2().ceil().max(20.0).exp2();
    let size_steps = (largest / size_step).ceil();

    let x = |seconds: f64| tenths(LEFT + (RIGHT - LEFT) * span(seconds).as_secs_f64() / end);
    let y = |bytes: f64| tenths(BOTTOM - (BOTTOM - TOP) * bytes / (size_step * size_steps));
    let corner = |point: &Point, bytes: u64| format!("{},{} ", x(point.time), y(bytes as f64));
    let upper: String = points.iter().map(|point| corner(point, point.largest)).collect();
    let lower: String = points.iter().rev().map(|point| corner(point, point.smallest)).collect();
    let mean: String = points.iter().map(|point| corner(point, point.total / u64::from(point.count))).collect();
    let column = tenths((RIGHT - LEFT) / points.len() as f64);
    html! {
        svg.chart viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } role="img" aria-label="The ranks' memory over time" {
            @for bytes in (0..=size_steps as u32).map(|steps| f64::from(steps) * size_step) {
                line x1=(LEFT) x2=(RIGHT) y1=(y(bytes)) y2=(y(bytes)) {}
                text x=(LEFT - 8.0) y=(y(bytes) + 4.0) text-anchor="end" { (words::size(bytes as u64)) }
            }
            @for seconds in (0..=(end / time_step) as u32).map(|steps| f64::from(steps) * time_step) {
                text x=(x(seconds)) y=(HEIGHT - 8.0) text-anchor="middle" { (words::duration(span(seconds))) }
            }
            @if has_several_ranks {
                polygon.band points={ (upper) (lower) } {}
                polyline.mean points=(mean) {}
            }
            polyline.largest points=(upper) {}
            @for point in points {
                rect x=(tenths(x(point.time) - column / 2.0)) y=(TOP) width=(column) height=(BOTTOM - TOP) {
                    title { (reading(point)) }
                }
            }
        }
    }
}

fn reading(point: &Point) -> String {
    let largest = words::named(&json::rank_from(point.world, point.rank));
    let time = words::duration(span(point.time));
    let [most, least, total] = [point.largest, point.smallest, point.total].map(words::size);
    format!("after {time}\nlargest: {most}, {largest}\nsmallest: {least}\ntogether: {total}")
}

fn tenths(number: f64) -> f64 {
    (number * 10.0).round() / 10.0
}
