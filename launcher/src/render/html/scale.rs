//! Colours for amounts, in equal steps from nothing to the largest.

use maud::{Markup, html};

/// Names in the style sheet, from little to much.
const COLOURS: [&str; 5] = ["s1", "s2", "s3", "s4", "s5"];

pub struct Scale {
    pub largest: u64,
}

impl Scale {
    pub fn colour(&self, amount: u64) -> &'static str {
        self.steps().find(|&(_, limit)| amount <= limit).map_or(COLOURS[COLOURS.len() - 1], |(colour, _)| colour)
    }

    /// Each colour with its meaning. `name` puts an amount into words.
    pub fn meanings(&self, name: impl Fn(u64) -> String) -> Vec<(&'static str, String)> {
        self.steps().map(|(colour, limit)| (colour, format!("up to {}", name(limit)))).collect()
    }

    fn steps(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let limit = |steps: u128| (u128::from(self.largest) * steps / COLOURS.len() as u128) as u64;
        COLOURS.into_iter().zip((1..).map(limit))
    }
}

/// The items of a list that explains colours.
pub fn legend(meanings: &[(&'static str, String)]) -> Markup {
    html! { @for (colour, meaning) in meanings { li { span class={ "swatch " (colour) } {} (meaning) } } }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_amount_has_the_colour_of_the_first_step_that_reaches_it() {
        let colours = [0, 20, 21, 100, 101].map(|amount| Scale { largest: 100 }.colour(amount));
        assert_eq!(colours, ["s1", "s1", "s2", "s5", "s5"]);
        assert_eq!(Scale { largest: u64::MAX }.colour(u64::MAX / 2), "s3");
    }
}
